// Assertions on absl::Status.
#pragma once

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define EXPECT_OK(result) EXPECT_TRUE(::zerod::test::Is((result), absl::StatusCode::kOk))
#define ASSERT_OK(result) ASSERT_TRUE(::zerod::test::Is((result), absl::StatusCode::kOk))
// EXPECT_FAILS(result, kNotFound), optionally with a part of the message.
#define EXPECT_FAILS(result, ...) \
  EXPECT_TRUE(::zerod::test::Is((result), absl::StatusCode::__VA_ARGS__))

namespace zerod::test {

inline testing::AssertionResult Mentions(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << part << "' is not in '" << text << "'";
}

inline testing::AssertionResult Is(const absl::Status& status, absl::StatusCode code,
                                   const std::string& part = "") {
  if (status.code() != code) return testing::AssertionFailure() << "got " << status;
  return Mentions(std::string(status.message()), part);
}

template <typename T>
testing::AssertionResult Is(const absl::StatusOr<T>& result, absl::StatusCode code,
                            const std::string& part = "") {
  return Is(result.status(), code, part);
}

// For helpers that return a value. GoogleTest reports the exception as the test's failure.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

}  // namespace zerod::test
