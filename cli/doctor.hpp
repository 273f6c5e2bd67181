#pragma once

#include "cli/report.hpp"

namespace tensord::cli {

// Looks at the daemon, if there is one, and at the machine. It starts nothing and changes nothing.
std::vector<Finding> examine(const std::string& socket);

// The machine's part (doctor_machine.cpp), as this process's user sees it.
Finding check_huge_pages();
Finding check_holes();
Finding check_heaps();
Finding check_gpus();

}  // namespace tensord::cli
