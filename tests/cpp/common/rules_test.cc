#include "common/rules.h"

#include <limits>

#include "common/state_schema.h"
#include "tests/cpp/checks.h"

namespace zerod::test {
namespace {

v1::Rule RuleNamed(const std::string& name, const std::vector<std::string>& slots) {
  return MakeRule(name, slots);
}

TEST(RulesTest, HyperparametersMustFitTheRule) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const GroupRule adam = Must(GroupRule::Create(RuleNamed("adam", {"exp_avg", "exp_avg_sq"})));
  const GroupRule sgd = Must(GroupRule::Create(RuleNamed("sgd", {})));
  EXPECT_OK(adam.Read(ToProto(Adam{.lr = 0})));
  for (const Adam& bad : {Adam{.lr = -1}, Adam{.lr = kNan}, Adam{.lr = 1e39}, Adam{.beta1 = 1},
                          Adam{.beta2 = -0.1}, Adam{.eps = -1}, Adam{.weight_decay = kInfinity}}) {
    EXPECT_FAILS(adam.Read(ToProto(bad)), kInvalidArgument);
  }
  EXPECT_FAILS(adam.Read(ToProto(Sgd{})), kInvalidArgument, "adam");
  EXPECT_FAILS(adam.Read({}), kInvalidArgument, "adam");
  EXPECT_FAILS(sgd.Read(ToProto(Sgd{.momentum = 0.9})), kInvalidArgument, "without momentum");
}

TEST(RulesTest, EveryHyperparameterTravels) {
  for (int flag = 0; flag < 3; ++flag) {
    const Adam sent{1, 2, 3, 4, 5, flag == 0, flag == 1, flag == 2};
    const auto got = std::get<Adam>(FromProto(ToProto(sent)).value());
    EXPECT_EQ(std::vector({got.lr, got.beta1, got.beta2, got.eps, got.weight_decay}),
              std::vector<double>({1, 2, 3, 4, 5}));
    EXPECT_EQ(std::vector({got.decoupled_weight_decay, got.bias_correction, got.maximize}),
              std::vector({flag == 0, flag == 1, flag == 2}));
    const auto sgd =
        std::get<Sgd>(FromProto(ToProto(Sgd{1, 2, 3, 4, flag == 0, flag == 1})).value());
    EXPECT_EQ(std::vector({sgd.lr, sgd.momentum, sgd.dampening, sgd.weight_decay}),
              std::vector<double>({1, 2, 3, 4}));
    EXPECT_EQ(std::vector({sgd.nesterov, sgd.maximize}), std::vector({flag == 0, flag == 1}));
  }
}

TEST(RulesTest, TheProtocolHasExactlyTheDescribedRulesAndHyperparameters) {
  const google::protobuf::Descriptor& all = *v1::Hyperparameters::descriptor();
  EXPECT_EQ(all.field_count(), std::ssize(KnownRules()));
  for (Hyperparameters& values : KnownRules()) {
    const RuleDescription rule = DescribeRule(values);
    const auto* const field = all.FindFieldByName(std::string(rule.name));
    ASSERT_NE(field, nullptr) << rule.name;
    EXPECT_EQ(field->message_type()->field_count(), std::ssize(rule.hyperparameters)) << rule.name;
    EXPECT_LE(rule.slots.size(), kMaxSlots);
    // Each gets a value of its own, which must come back under its name.
    double next = 0;
    for (const RuleDescription::Hyperparameter& each : rule.hyperparameters) {
      std::visit([&]<typename T>(T* value) { *value = static_cast<T>(++next); }, each.value);
    }
    Hyperparameters received = FromProto(ToProto(values)).value();
    EXPECT_EQ(received.index(), values.index());
    for (const RuleDescription::Hyperparameter& each : rule.hyperparameters) {
      EXPECT_EQ(ValueOf(DescribeRule(received), each.name), ValueOf(rule, each.name));
    }
  }
}

TEST(StateSchemaTest, EachGroupHasItsOwnRuleAndSlots) {
  v1::JobSpec spec;
  spec.set_groups(4);
  *spec.add_group_rules() = RuleNamed("sgd", {});
  *spec.add_group_rules() = RuleNamed("lion", {"exp_avg"});
  *spec.add_group_rules() = RuleNamed("sgd", {"momentum_buffer"});
  EXPECT_FAILS(StateSchema::Create(spec), kInvalidArgument, "3 rules for 4 parameter groups");

  *spec.add_group_rules() = RuleNamed("lamb", {"exp_avg", "exp_avg_sq"});
  const StateSchema schema = Must(StateSchema::Create(spec));
  EXPECT_EQ(schema.Name(), "sgd+lion+lamb");
  EXPECT_EQ(schema.SlotNames(),
            std::vector<std::string>({"exp_avg", "momentum_buffer", "exp_avg_sq"}));
  EXPECT_TRUE(schema.NeedsTensorNorms());
  EXPECT_FALSE(schema.RuleOf(1).needs_tensor_norms);
  EXPECT_EQ(schema.RuleOf(0).text, "sgd (no state)");
  EXPECT_EQ(Must(schema.RuleOf(2).Read(ToProto(Sgd{.momentum = 1}))).used_slots, std::vector{0});
  EXPECT_TRUE(Must(schema.RuleOf(2).Read(ToProto(Sgd{}))).used_slots.empty());
}

}  // namespace
}  // namespace zerod::test
