#include "server/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

namespace zerod::server {

void StartLog(const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("zerod"));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%e zerod %l: %v");
  spdlog::set_level(spdlog::level::from_str(level));
}

void WriteLog(LogLevel level, const std::string& text) {
  if (level == LogLevel::kInfo) spdlog::info(text);
  if (level == LogLevel::kWarning) spdlog::warn(text);
  if (level == LogLevel::kError) spdlog::error(text);
}

}  // namespace zerod::server
