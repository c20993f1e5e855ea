#include <nlohmann/json.hpp>

#include "cli/status_view.h"

namespace zerod::cli {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

Json ToJson(const Message& message);

// `index` is read only for a repeated field. The switch has no default, so that the compiler checks
// that it covers every type.
Json ValueOf(const Message& message, const FieldDescriptor* field, int index) {
  using Get = google::protobuf::Reflection;
  const Get& get = *message.GetReflection();
  const auto value = [&](auto singular, auto repeated) {
    return field->is_repeated() ? (get.*repeated)(message, field, index)
                                : (get.*singular)(message, field);
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return value(&Get::GetBool, &Get::GetRepeatedBool);
    case FieldDescriptor::CPPTYPE_INT32:
      return value(&Get::GetInt32, &Get::GetRepeatedInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return value(&Get::GetInt64, &Get::GetRepeatedInt64);
    case FieldDescriptor::CPPTYPE_UINT32:
      return value(&Get::GetUInt32, &Get::GetRepeatedUInt32);
    case FieldDescriptor::CPPTYPE_UINT64:
      return value(&Get::GetUInt64, &Get::GetRepeatedUInt64);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return value(&Get::GetFloat, &Get::GetRepeatedFloat);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return value(&Get::GetDouble, &Get::GetRepeatedDouble);
    case FieldDescriptor::CPPTYPE_STRING:
      return value(&Get::GetString, &Get::GetRepeatedString);
    case FieldDescriptor::CPPTYPE_ENUM:
      return value(&Get::GetEnum, &Get::GetRepeatedEnum)->name();
    case FieldDescriptor::CPPTYPE_MESSAGE:
      break;
  }
  return ToJson(field->is_repeated() ? get.GetRepeatedMessage(message, field, index)
                                     : get.GetMessage(message, field));
}

Json ToJson(const Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    Json& value = object[field->name()] =
        field->is_repeated() ? Json::array() : ValueOf(message, field, 0);
    const int size = field->is_repeated() ? message.GetReflection()->FieldSize(message, field) : 0;
    for (int index = 0; index < size; ++index) value.push_back(ValueOf(message, field, index));
  }
  return object;
}

}  // namespace

std::string StatusJson(const v1::ClusterStatus& status, bool one_line) {
  return ToJson(status).dump(one_line ? -1 : 2) + "\n";
}

}  // namespace zerod::cli
