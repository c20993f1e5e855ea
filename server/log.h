// The daemon's log, on standard error.
#pragma once

#include <string>

#include "absl/strings/str_cat.h"

namespace zerod::server {

enum class LogLevel { kInfo, kWarning, kError };

// `level` is "info", "warn", "error" or "off". As JSON, a line is an object of "time", "level" and
// "message". Control characters are escaped in either form.
void StartLog(const std::string& level, bool as_json = false);

void WriteLog(LogLevel level, const std::string& text);

template <typename... Parts>
void Log(LogLevel level, const Parts&... parts) {
  WriteLog(level, absl::StrCat(parts...));
}

}  // namespace zerod::server
