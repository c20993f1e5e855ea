// A directory that lasts as long as a test.
#pragma once

#include <filesystem>
#include <string>

#include "common/text.h"

namespace zerod::test {

class ScratchDirectory {
 public:
  ScratchDirectory() { std::filesystem::create_directory(path_); }
  ScratchDirectory(const ScratchDirectory&) = delete;
  ScratchDirectory& operator=(const ScratchDirectory&) = delete;
  ~ScratchDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  const std::filesystem::path path_ =
      std::filesystem::canonical(std::filesystem::temp_directory_path()) / ("zerod-" + RandomId());
};

}  // namespace zerod::test
