add_library(tensord_journal STATIC encoding.cpp journal.cpp)
target_link_libraries(tensord_journal PUBLIC tensord_broker Boost::headers PRIVATE tensord_xxhash)
