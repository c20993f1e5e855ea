#include <nlohmann/json.hpp>

#include "cli/status_view.h"

namespace zerod::cli {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

Json ToJson(const Message& message);

Json Singular(const Message& message, const FieldDescriptor* field) {
  const google::protobuf::Reflection& get = *message.GetReflection();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return get.GetBool(message, field);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return get.GetDouble(message, field);
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToJson(get.GetMessage(message, field));
    case FieldDescriptor::CPPTYPE_UINT32:
      return get.GetUInt32(message, field);
    case FieldDescriptor::CPPTYPE_UINT64:
      return get.GetUInt64(message, field);
    default:
      return get.GetString(message, field);
  }
}

Json Repeated(const Message& message, const FieldDescriptor* field) {
  const google::protobuf::Reflection& get = *message.GetReflection();
  Json list = Json::array();
  for (int i = 0; i < get.FieldSize(message, field); ++i) {
    list.push_back(field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE
                       ? ToJson(get.GetRepeatedMessage(message, field, i))
                       : Json(get.GetRepeatedString(message, field, i)));
  }
  return list;
}

// Knows the types that admin.proto uses.
Json ToJson(const Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    object[field->name()] =
        field->is_repeated() ? Repeated(message, field) : Singular(message, field);
  }
  return object;
}

}  // namespace

std::string StatusJson(const v1::ClusterStatus& status, bool one_line) {
  return ToJson(status).dump(one_line ? -1 : 2) + "\n";
}

}  // namespace zerod::cli
