#pragma once

#include <gtest/gtest.h>
#include <tensord/tensord.h>

#include "support/daemon.hpp"

#define ASSERT_OK(call) ASSERT_EQ(call, TENSORD_OK) << tensord_last_error()

namespace tensord::test {

// A client of a real daemon. It closes the tensor and the value that a test's own set-up makes.
class CClient : public testing::Test {
 protected:
  void SetUp() override {
    const std::string socket = daemon.socket();
    tensord_connect_options options = TENSORD_CONNECT_OPTIONS_INIT;
    options.socket = socket.c_str();
    ASSERT_OK(tensord_connect(&options, &client));
  }

  ~CClient() override {
    tensord_client_close(client);
    tensord_tensor_close(tensor);
    tensord_value_close(value);
  }

  const Daemon daemon;
  tensord_client* client = nullptr;
  tensord_tensor* tensor = nullptr;
  tensord_value* value = nullptr;
};

}  // namespace tensord::test
