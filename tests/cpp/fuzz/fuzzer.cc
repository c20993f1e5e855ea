// libFuzzer's entry points. A fuzzer takes libFuzzer's arguments, and adds its seeds to them.
#include "tests/cpp/fuzz/fuzzer.h"

#include <google/protobuf/stubs/logging.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/cpp/fuzz/mutator.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::fuzz {
namespace {

using google::protobuf::Message;

constexpr size_t kMaxInputBytes = 16 << 10;

class Session {
 public:
  Session() = default;
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    for (const auto& [milestone, runs] : runs_that_reached_) {
      std::cerr << absl::StrFormat("%9d runs: %s\n", runs, milestone);
    }
  }

  // The user's come last, and so prevail.
  void AddArguments(int& argc, char**& argv) {
    std::vector<std::string> paths;
    for (const Target::Seed& seed : target_.seeds) {
      paths.push_back(seed_directory_ / absl::StrCat("seed-", paths.size()));
      const std::string bytes = seed.input->SerializeAsString();
      std::ofstream(paths.back()) << bytes;
      promised_[bytes] = seed.reaches;
    }
    arguments_ = {argv[0],
                  "-seed_inputs=" + absl::StrJoin(paths, ","),
                  absl::StrCat("-max_len=", kMaxInputBytes),
                  "-mutate_depth=1",
                  "-malloc_limit_mb=256",
                  "-timeout=30"};
    arguments_.insert(arguments_.end(), argv + 1, argv + argc);
    is_replay_ = std::any_of(argv + 1, argv + argc, [](const char* argument) {
      std::error_code ignored;
      return std::filesystem::is_regular_file(argument, ignored);
    });
    for (std::string& argument : arguments_) pointers_.push_back(argument.data());
    argc = static_cast<int>(pointers_.size());
    pointers_.push_back(nullptr);
    argv = pointers_.data();
  }

  const Message& Seed(size_t index) const {
    return *target_.seeds[index % target_.seeds.size()].input;
  }

  // Null if the bytes are no input.
  std::unique_ptr<Message> Parse(const uint8_t* bytes, size_t size) const {
    std::unique_ptr<Message> input(Seed(0).New());
    return input->ParseFromArray(bytes, static_cast<int>(size)) ? std::move(input) : nullptr;
  }

  // Returns whether the bytes are an input.
  bool Run(const uint8_t* bytes, size_t size) {
    const std::unique_ptr<Message> input = Parse(bytes, size);
    if (!input) return false;
    if (is_replay_) std::cerr << input->DebugString();
    reached_.clear();
    target_.run(*input);
    for (const Milestone& milestone : reached_) ++runs_that_reached_[milestone];
    if (const auto seed = promised_.find(std::string(reinterpret_cast<const char*>(bytes), size));
        seed != promised_.end()) {
      for (const Milestone& milestone : seed->second) {
        Require(reached_.contains(milestone), "a seed does not reach: ", milestone);
      }
    }
    return true;
  }

  void Reach(const Milestone& milestone) { reached_.insert(milestone); }

 private:
  const google::protobuf::LogSilencer silencer_;  // it complains of every string that is no UTF-8
  const Target target_ = MakeTarget();
  const test::ScratchDirectory seed_directory_;
  std::vector<std::string> arguments_;
  std::vector<char*> pointers_;
  bool is_replay_ = false;
  std::map<std::string, std::vector<Milestone>> promised_;  // by a seed's bytes
  std::set<Milestone> reached_;
  std::map<Milestone, uint64_t> runs_that_reached_;
};

Session& TheSession() {
  static Session session;
  return session;
}

// Returns 0 if it does not fit.
size_t Store(const Message& input, uint8_t* bytes, size_t most_bytes) {
  return input.SerializeToArray(bytes, static_cast<int>(most_bytes)) ? input.GetCachedSize() : 0;
}

}  // namespace

void Reach(const Milestone& milestone) { TheSession().Reach(milestone); }

void Violate(const std::string& what) {
  std::cerr << "VIOLATION: " << what << '\n';
  std::abort();
}

void MergeText(const std::string& text, Message& message) {
  Require(google::protobuf::TextFormat::MergeFromString(text, &message), "cannot parse: ", text);
}

std::string Damaged(std::string bytes, const google::protobuf::RepeatedPtrField<Damage>& damage) {
  for (const Damage& each : damage) {
    bytes.replace(each.offset_bytes() % (bytes.size() + 1), each.erased_bytes(), each.inserted());
  }
  return bytes;
}

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  TheSession().AddArguments(*argc, *argv);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  return TheSession().Run(bytes, size) ? 0 : -1;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* bytes, size_t size, size_t most_bytes,
                                          unsigned seed) {
  const std::unique_ptr<Message> input = TheSession().Parse(bytes, size);
  if (!input) return 0;
  // Most of what a corpus gathers ends in a refusal, behind which a change reaches nothing.
  if (seed % 4 == 0) input->CopyFrom(TheSession().Seed(seed / 4));
  Mutate(*input, seed);
  return Store(*input, bytes, most_bytes);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size,
                                            const uint8_t* second, size_t second_size, uint8_t* out,
                                            size_t most_bytes, unsigned seed) {
  const std::unique_ptr<Message> input = TheSession().Parse(first, first_size);
  const std::unique_ptr<Message> donor = TheSession().Parse(second, second_size);
  if (!input || !donor) return 0;
  CrossOver(*input, *donor, seed);
  return Store(*input, out, most_bytes);
}

}  // namespace zerod::fuzz
