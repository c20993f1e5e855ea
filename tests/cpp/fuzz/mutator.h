// Changes any Protobuf message field by field, so that what comes out still parses.
#pragma once

#include <google/protobuf/message.h>

#include <cstdint>

namespace zerod::fuzz {

// Both depend on their arguments alone.
void Mutate(google::protobuf::Message& message, uint64_t seed);
// Gives `message` a part of `donor`, which is of the same type.
void CrossOver(google::protobuf::Message& message, const google::protobuf::Message& donor,
               uint64_t seed);

}  // namespace zerod::fuzz
