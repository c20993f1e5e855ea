#include "server/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <nlohmann/json.hpp>

#include "common/text.h"

namespace zerod::server {
namespace {

std::atomic<bool> log_is_json = false;

}  // namespace

void StartLog(const std::string& level, bool as_json) {
  log_is_json = as_json;
  spdlog::set_default_logger(spdlog::stderr_logger_mt("zerod"));
  spdlog::set_pattern(as_json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%e%z","level":"%l","message":%v})"
                              : "%Y-%m-%dT%H:%M:%S.%e zerod %l: %v");
  spdlog::set_level(spdlog::level::from_str(level));
}

void WriteLog(LogLevel level, const std::string& text) {
  std::string line = Printable(text);
  if (log_is_json) {
    line = nlohmann::json(line).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }
  if (level == LogLevel::kInfo) spdlog::info(line);
  if (level == LogLevel::kWarning) spdlog::warn(line);
  if (level == LogLevel::kError) spdlog::error(line);
}

}  // namespace zerod::server
