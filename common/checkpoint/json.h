// Reads JSON that anyone may have written. Only the files of this directory may include it.
#pragma once

#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/protocol.h"
#include "common/status.h"

namespace zerod::checkpoint::json {

using Value = nlohmann::json;

// The functions below throw this, and Parse catches it.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Require(const absl::Status& status) {
  if (!status.ok()) throw Malformed(std::string(status.message()));
}

inline const Value& Member(const Value& object, const char* key, Value::value_t type) {
  const auto found = object.find(key);
  if (found == object.end()) throw Malformed(absl::StrCat("\"", key, "\" is missing"));
  if (found->type() != type) throw Malformed(absl::StrCat("\"", key, "\" has the wrong type"));
  return *found;
}

inline const std::string& Text(const Value& object, const char* key) {
  return Member(object, key, Value::value_t::string).get_ref<const std::string&>();
}

inline int64_t AsCount(const Value& value, const char* key) {
  if (value.is_number_unsigned() && value.get<uint64_t>() <= kMaxCount) {
    return value.get<int64_t>();
  }
  throw Malformed(absl::StrCat("\"", key, "\" has a value that is no count, or is absurdly large"));
}

inline int64_t Count(const Value& object, const char* key) {
  const auto found = object.find(key);
  return AsCount(found == object.end() ? Value() : *found, key);
}

inline std::vector<int64_t> Counts(const Value& object, const char* key) {
  std::vector<int64_t> counts;
  for (const Value& item : Member(object, key, Value::value_t::array)) {
    counts.push_back(AsCount(item, key));
  }
  return counts;
}

// Invalid UTF-8 is replaced. Names that Protobuf has carried have none.
inline std::string Dump(const Value& value) {
  return value.dump(-1, ' ', false, Value::error_handler_t::replace);
}

// Dump recurses, so a document must be shallow.
inline void RequireShallow(const std::string& text) {
  constexpr int kMaxDepth = 12;
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted) {
      if (c == '\\') ++i;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxDepth) {
      throw Malformed("it is nested too deeply");
    }
  }
}

// Calls read(document). A top-level member named `skipped` is left out, and takes no memory.
template <typename Read>
absl::Status Parse(const std::string& text, const std::string& path, const Read& read,
                   const char* skipped = nullptr) {
  const auto filter = [&](int depth, Value::parse_event_t event, const Value& parsed) {
    return depth != 1 || event != Value::parse_event_t::key || parsed != skipped;
  };
  std::string cause;
  try {
    RequireShallow(text);
    // With a filter, parsing a list of objects that are kept takes quadratic time.
    Value document = skipped == nullptr ? Value::parse(text) : Value::parse(text, filter);
    if (!document.is_object()) throw Malformed("it is not a JSON object");
    return read(document);
  } catch (const Value::parse_error& error) {
    cause = error.byte > text.size() ? "it is truncated"
                                     : absl::StrCat("it is not valid JSON at byte ", error.byte);
  } catch (const Value::exception&) {
    cause = "a value is out of range, or has the wrong type";
  } catch (const Malformed& error) {
    cause = error.what();
  }
  return Fail(absl::StatusCode::kDataLoss, path, " is damaged: ", cause);
}

}  // namespace zerod::checkpoint::json
