// Stands for the HIP runtime that a hipFile links. It only says that it was loaded.
#include <cstdlib>
#include <fstream>

namespace {

[[gnu::constructor]] void log_loading() {
  if (const char* log = std::getenv("FST_SIMULATED_RUNTIME_LOG"))
    std::ofstream(log, std::ios::app) << FST_HIP_MAJOR << "\n";
}

}  // namespace
