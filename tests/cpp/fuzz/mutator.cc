#include "tests/cpp/fuzz/mutator.h"

#include <google/protobuf/text_format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "common/protocol.h"
#include "tests/cpp/specs.h"

namespace zerod::fuzz {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;
using Reals = std::numeric_limits<double>;

// One field of one message, or one element of it.
struct Place {
  Message* message;
  const Field* field;
  int index;  // -1 unless the field is repeated
};

// Of a place that holds no message.
std::string Printed(const Place& at) {
  std::string text;
  google::protobuf::TextFormat::PrintFieldValueToString(*at.message, at.field, at.index, &text);
  return text;
}

// The messages in a tree, and the values that are set in it.
struct Census {
  explicit Census(Message& root) { Add(root); }

  void Add(Message& message) {
    messages.push_back(&message);
    const Reflection& reflection = *message.GetReflection();
    std::vector<const Field*> fields;
    reflection.ListFields(message, &fields);
    for (const Field* field : fields) {
      const int count = field->is_repeated() ? reflection.FieldSize(message, field) : 1;
      for (int i = 0; i < count; ++i) {
        const Place place{&message, field, field->is_repeated() ? i : -1};
        const bool is_joint = field->cpp_type() == Field::CPPTYPE_MESSAGE;
        (is_joint ? joints : leaves).push_back(place);
        if (is_joint) Add(Child(place));
        if (field->cpp_type() != Field::CPPTYPE_STRING) continue;
        texts.emplace_back(field, place.index < 0
                                      ? reflection.GetString(message, field)
                                      : reflection.GetRepeatedString(message, field, i));
      }
    }
  }

  static Message& Child(const Place& at) {
    const Reflection& reflection = *at.message->GetReflection();
    return at.index < 0 ? *reflection.MutableMessage(at.message, at.field)
                        : *reflection.MutableRepeatedMessage(at.message, at.field, at.index);
  }

  std::vector<Message*> messages;
  std::vector<Place> joints;  // which hold messages
  std::vector<Place> leaves;
  std::vector<std::pair<const Field*, std::string>> texts;
};

class Mutator {
 public:
  Mutator(Message& root, test::Dice& dice) : census_(root), dice_(dice) {}

  // After either, the census is out of date.
  void ChangeOnePlace() {
    const bool of_leaf = !dice_.OneIn(4);
    const std::vector<Place>& places = of_leaf ? census_.leaves : census_.joints;
    if (places.empty() || dice_.OneIn(3)) return SetAnyField(*Pick(census_.messages));
    const Place& at = Pick(places);
    if (dice_.OneIn(of_leaf ? 10 : 3)) return Erase(at);
    if (at.index >= 0 && dice_.OneIn(3)) return Shift(at, dice_.Between(0, Size(at) - 1));
    if (!of_leaf) return Graft(at, census_);
    dice_.OneIn(3) ? ChangeEverywhere(at) : Change(at);
  }

  void TakeFrom(const Census& donor) {
    if (!census_.joints.empty()) Graft(Pick(census_.joints), donor);
  }

 private:
  template <typename List>
  const typename List::value_type& Pick(const List& list) {
    return list[dice_.Between(0, std::ssize(list) - 1)];
  }

  static int Size(const Place& at) {
    return at.message->GetReflection()->FieldSize(*at.message, at.field);
  }

  // Moves an element, and leaves the others in their order.
  static void Shift(const Place& at, int to) {
    const int step = to > at.index ? 1 : -1;
    for (int i = at.index; i != to; i += step) {
      at.message->GetReflection()->SwapElements(at.message, at.field, i, i + step);
    }
  }

  static void Erase(const Place& at) {
    if (at.index < 0) return at.message->GetReflection()->ClearField(at.message, at.field);
    Shift(at, Size(at) - 1);
    at.message->GetReflection()->RemoveLast(at.message, at.field);
  }

  // Copies a message of the place's type over it or, in a list, more often to somewhere in it.
  void Graft(const Place& at, const Census& donor) {
    std::vector<const Message*> alike;
    std::ranges::copy_if(donor.messages, std::back_inserter(alike), [&](const Message* message) {
      return message->GetDescriptor() == at.field->message_type();
    });
    if (alike.empty()) return;
    const Message& source = *Pick(alike);
    std::unique_ptr<Message> copy(source.New());  // since either may hold the other
    copy->CopyFrom(source);
    if (at.index < 0 || dice_.OneIn(4)) return Census::Child(at).CopyFrom(*copy);
    at.message->GetReflection()->AddAllocatedMessage(at.message, at.field, copy.release());
    Shift({at.message, at.field, Size(at) - 1}, dice_.Between(0, Size(at) - 1));
  }

  void SetAnyField(Message& message) {
    const auto& type = *message.GetDescriptor();
    if (type.field_count() == 0) return;
    const Field* const field = type.field(dice_.Between(0, type.field_count() - 1));
    Place at{&message, field, -1};
    if (field->is_repeated()) at.index = Size(at);
    if (field->cpp_type() != Field::CPPTYPE_MESSAGE) return Change(at);
    const Reflection& reflection = *message.GetReflection();
    Message& child = *(at.index < 0 ? reflection.MutableMessage(&message, field)
                                    : reflection.AddMessage(&message, field));
    if (!dice_.OneIn(4)) SetAnyField(child);
  }

  // What must agree, such as two trainers' shapes, then still does.
  void ChangeEverywhere(const Place& at) {
    const std::string old = Printed(at);
    const test::Dice start = dice_;
    for (const Place& leaf : census_.leaves) {
      if (leaf.field != at.field || Printed(leaf) != old) continue;
      dice_ = start;
      Change(leaf);
    }
  }

  // The index may be the list's size, which appends.
  void Change(const Place& at) {
    const Reflection& reflection = *at.message->GetReflection();
    const auto integer = [&](auto old) { return static_cast<decltype(old)>(Integer(old)); };
    const auto real = [&](auto old) { return static_cast<decltype(old)>(Real(old)); };
    const auto flip = [](bool old) { return !old; };
    const auto text = [&](std::string old) { return Text(*at.field, std::move(old)); };
    const auto choice = [&](int old) -> int {
      return dice_.OneIn(8) ? integer(old)
                            : dice_.Between(0, at.field->enum_type()->value_count() - 1);
    };
#define ZEROD_CHANGE(TYPE, Name, next)                                                  \
  case Field::CPPTYPE_##TYPE:                                                           \
    if (at.index < 0) {                                                                 \
      return reflection.Set##Name(at.message, at.field,                                 \
                                  (next)(reflection.Get##Name(*at.message, at.field))); \
    }                                                                                   \
    if (at.index == Size(at)) reflection.Add##Name(at.message, at.field, {});           \
    return reflection.SetRepeated##Name(                                                \
        at.message, at.field, at.index,                                                 \
        (next)(reflection.GetRepeated##Name(*at.message, at.field, at.index)))
    switch (at.field->cpp_type()) {
      ZEROD_CHANGE(INT32, Int32, integer);
      ZEROD_CHANGE(INT64, Int64, integer);
      ZEROD_CHANGE(UINT32, UInt32, integer);
      ZEROD_CHANGE(UINT64, UInt64, integer);
      ZEROD_CHANGE(DOUBLE, Double, real);
      ZEROD_CHANGE(FLOAT, Float, real);
      ZEROD_CHANGE(BOOL, Bool, flip);
      ZEROD_CHANGE(ENUM, EnumValue, choice);
      ZEROD_CHANGE(STRING, String, text);
      case Field::CPPTYPE_MESSAGE:
        return;
    }
#undef ZEROD_CHANGE
  }

  // Small, near the old one, or around a power of two, as every limit and every overflow is.
  uint64_t Integer(uint64_t old) {
    if (dice_.OneIn(2)) return dice_.Between(0, 4);
    if (dice_.OneIn(3)) return old + dice_.Between(-2, 2);
    if (dice_.OneIn(4)) return dice_.Between(0, 2500);
    const int bits = dice_.OneIn(3) ? Pick(std::array{31, 32, 63}) : dice_.Between(0, 63);
    const uint64_t power = uint64_t{1} << bits;
    return (dice_.OneIn(6) ? -power : power) + dice_.Between(-1, 1);
  }

  double Real(double old) {
    if (dice_.OneIn(2)) return Pick(std::array{0.0, 0.5, 1.0, 2.0, old * 2, old / 2, -old});
    return Pick(std::array{Reals::quiet_NaN(), Reals::infinity(), Reals::max(), Reals::denorm_min(),
                           kMinWeight, kMaxWeight, 1e-45, 1e19, 1e39});
  }

  // Only `bytes` may be other than UTF-8.
  std::string Text(const Field& field, std::string text) {
    const bool is_binary = field.type() == Field::TYPE_BYTES;
    std::vector<const std::string*> others;
    const bool any_field = dice_.OneIn(3);
    for (const auto& [owner, other] : census_.texts) {
      if (any_field ? owner->type() == field.type() : owner == &field) others.push_back(&other);
    }
    if (!others.empty() && dice_.OneIn(3)) return *Pick(others);
    const auto at_boundary = [&](size_t at) {
      while (!is_binary && at < text.size() && (text[at] & 0xc0) == 0x80) ++at;
      return at;
    };
    const size_t start = at_boundary(dice_.Between(0, std::ssize(text)));
    if (dice_.OneIn(6)) return text.erase(start);
    const size_t end = at_boundary(std::min<size_t>(start + dice_.Between(0, 1), text.size()));
    const std::string word =
        dice_.OneIn(2)
            ? std::string(1, dice_.Between(0, is_binary && dice_.OneIn(2) ? 0xff : 0x7f))
            : Pick(std::array{"", "/", "..", "/../", "~", "\n", "\"", "\\", "[", "{", "é", "€"});
    for (size_t count = dice_.OneIn(12) ? kMaxNameBytes : 0; count > 0; --count) {
      text.insert(end, word);
    }
    return text.replace(start, end - start, word);
  }

  const Census census_;
  test::Dice& dice_;
};

}  // namespace

void Mutate(Message& message, uint64_t seed) {
  test::Dice dice(seed);
  do {
    Mutator(message, dice).ChangeOnePlace();
  } while (dice.OneIn(3));
}

void CrossOver(Message& message, const Message& donor, uint64_t seed) {
  test::Dice dice(seed);
  const std::unique_ptr<Message> copy(donor.New());
  copy->CopyFrom(donor);
  Mutator(message, dice).TakeFrom(Census(*copy));
}

}  // namespace zerod::fuzz
