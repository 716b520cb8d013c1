#include "sys/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace fst {

void Log::write(const std::string& line) {
  // A logger for each line shares no lock that a fork could leave held, and stays out of the program's own
  // spdlog registry. The C library keeps lines whole.
  spdlog::logger logger("fst", std::make_shared<spdlog::sinks::stderr_sink_st>());
  logger.set_level(spdlog::level::debug);
  logger.set_pattern("%l: %H:%M:%S.%f %v");
  logger.log(spdlog::level::debug, spdlog::string_view_t(line));
}

}  // namespace fst
