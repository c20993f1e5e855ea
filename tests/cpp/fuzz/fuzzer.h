// What each fuzzer defines, and what they share. fuzzer.cc joins it to libFuzzer.
#pragma once

#include <google/protobuf/message.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "tests/cpp/fuzz/inputs.pb.h"

namespace zerod::fuzz {

// What a run has got to, such as "a step was applied".
using Milestone = std::string;

struct Target {
  struct Seed {
    std::shared_ptr<const google::protobuf::Message> input;
    // The fuzzer fails if the seed does not get there, so it cannot become shallow unnoticed.
    std::vector<Milestone> reaches;
  };

  // At least one. Every input is of their type.
  std::vector<Seed> seeds;
  // Keeps nothing from one call to the next.
  std::function<void(const google::protobuf::Message&)> run;
};

Target MakeTarget();

// At its end the fuzzer tells how many runs got to each.
void Reach(const Milestone& milestone);

// Ends the process, and libFuzzer keeps the input.
[[noreturn]] void Violate(const std::string& what);

template <typename... Parts>
void Require(bool holds, const Parts&... what) {
  if (!holds) Violate(absl::StrCat(what...));
}

inline void RequireOk(const absl::Status& status) {
  if (!status.ok()) Violate(status.ToString());
}

template <typename T>
T RequireOk(absl::StatusOr<T> result) {
  RequireOk(result.status());
  return *std::move(result);
}

void MergeText(const std::string& text, google::protobuf::Message& message);

template <typename Input>
Target::Seed SeedOf(const std::string& text, std::vector<Milestone> reaches) {
  const auto input = std::make_shared<Input>();
  MergeText(text, *input);
  return {input, std::move(reaches)};
}

std::string Damaged(std::string bytes, const google::protobuf::RepeatedPtrField<Damage>& damage);

}  // namespace zerod::fuzz
