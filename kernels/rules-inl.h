// The per-element math of every rule, over a value type V: a float, or a vector of them.
//
// A function is compiled for the instruction set in force where it is defined, so this file has no
// include guard: each backend includes it inside its own namespace, after kernels/rules.h and after
// it has declared
//   ZEROD_RULE_FUNCTION   the qualifiers of these functions
//   Splat<V>(float)       a V with that value in every lane
//   Sqrt(V)
//   IfGreater(a, b, x, y) x in the lanes where a > b, and otherwise y
// Sqrt and V's + - * / must each round once, as IEEE 754 says. Backends then agree bit for bit.

// Returns 1 or -1. A zero or a NaN stays as it is.
template <typename V>
ZEROD_RULE_FUNCTION V Sign(V value) {
  const V zero = Splat<V>(0);
  return IfGreater(value, zero, Splat<V>(1), IfGreater(zero, value, Splat<V>(-1), value));
}

template <typename V>
ZEROD_RULE_FUNCTION V Gradient(const GradientTerms& terms, V sum, V weight) {
  const V gradient = Splat<V>(terms.sum_factor) * sum;
  return terms.l2_decay == 0 ? gradient : gradient + Splat<V>(terms.l2_decay) * weight;
}

template <typename V>
ZEROD_RULE_FUNCTION V Blend(const ExponentialAverage& average, V old, V value) {
  return Splat<V>(average.beta) * old + Splat<V>(average.one_minus_beta) * value;
}

// Updates Adam's two moments, which are in `slots`.
template <typename R, typename V>
ZEROD_RULE_FUNCTION void UpdateMoments(const R& rule, V gradient, V* slots) {
  slots[0] = Blend(rule.exp_avg, slots[0], gradient);
  slots[1] = Splat<V>(rule.exp_avg_sq.beta) * slots[1] +
             Splat<V>(rule.exp_avg_sq.one_minus_beta) * gradient * gradient;
}

// Updates the `slots`, and returns what the weight moves against.
template <typename V>
ZEROD_RULE_FUNCTION V Direction(const LambRule& rule, V sum, V weight, V* slots) {
  UpdateMoments(rule, Splat<V>(rule.sum_factor) * sum, slots);
  return slots[0] / (Sqrt(slots[1]) + Splat<V>(rule.eps)) + Splat<V>(rule.weight_decay) * weight;
}

template <typename V>
ZEROD_RULE_FUNCTION V AdamStep(const AdamRule& rule, V weight, V exp_avg, V exp_avg_sq) {
  const V denominator = Sqrt(exp_avg_sq) * Splat<V>(rule.root_correction) + Splat<V>(rule.eps);
  return Splat<V>(rule.weight_factor) * weight - Splat<V>(rule.step_size) * exp_avg / denominator;
}

// Each Apply updates the rule's kSlots `slots` and returns the new weight.

template <typename V>
ZEROD_RULE_FUNCTION V Apply(const AdamRule& rule, V sum, V weight, V* slots) {
  UpdateMoments(rule, Gradient(rule.gradient, sum, weight), slots);
  return AdamStep(rule, weight, slots[0], slots[1]);
}

template <typename V>
ZEROD_RULE_FUNCTION V Apply(const AmsGradRule& rule, V sum, V weight, V* slots) {
  UpdateMoments(rule.adam, Gradient(rule.adam.gradient, sum, weight), slots);
  slots[2] = IfGreater(slots[2], slots[1], slots[2], slots[1]);
  return AdamStep(rule.adam, weight, slots[0], slots[2]);
}

template <typename V>
ZEROD_RULE_FUNCTION V Apply(const SgdRule& rule, V sum, V weight, V* /*slots*/) {
  return weight - Splat<V>(rule.lr) * Gradient(rule.gradient, sum, weight);
}

template <typename V>
ZEROD_RULE_FUNCTION V Apply(const MomentumRule& rule, V sum, V weight, V* slots) {
  const V gradient = Gradient(rule.gradient, sum, weight);
  const V momentum = Splat<V>(rule.momentum);
  V& buffer = slots[0];
  buffer = rule.first_update ? gradient
                             : momentum * buffer + Splat<V>(rule.one_minus_dampening) * gradient;
  const V direction = rule.nesterov ? gradient + momentum * buffer : buffer;
  return weight - Splat<V>(rule.lr) * direction;
}

template <typename V>
ZEROD_RULE_FUNCTION V Apply(const LionRule& rule, V sum, V weight, V* slots) {
  const V gradient = Splat<V>(rule.sum_factor) * sum;
  const V direction = Sign(Blend(rule.direction, slots[0], gradient));
  slots[0] = Blend(rule.exp_avg, slots[0], gradient);
  return Splat<V>(rule.weight_factor) * weight - Splat<V>(rule.lr) * direction;
}

template <typename V>
ZEROD_RULE_FUNCTION V Apply(const AdagradRule& rule, V sum, V weight, V* slots) {
  const V gradient = Gradient(rule.gradient, sum, weight);
  slots[0] = slots[0] + Splat<V>(rule.start) + gradient * gradient;
  return weight - Splat<V>(rule.step_size) * gradient / (Sqrt(slots[0]) + Splat<V>(rule.eps));
}

template <typename V>
ZEROD_RULE_FUNCTION V Apply(const LambRule& rule, V sum, V weight, V* slots) {
  return weight - Splat<V>(rule.step_size) * Direction(rule, sum, weight, slots);
}

template <bool kHasMomentum, bool kIsCentered, typename V>
ZEROD_RULE_FUNCTION V Apply(const RmsPropRule<kHasMomentum, kIsCentered>& rule, V sum, V weight,
                            V* slots) {
  const V gradient = Gradient(rule.gradient, sum, weight);
  V variance = slots[0] = Blend(rule.average, slots[0], gradient * gradient);
  if constexpr (kIsCentered) {
    V& mean = slots[kHasMomentum ? 2 : 1];
    mean = Blend(rule.average, mean, gradient);
    variance = IfGreater(mean * mean, variance, Splat<V>(0), variance - mean * mean);
  }
  V direction = gradient / (Sqrt(variance) + Splat<V>(rule.eps));
  if constexpr (kHasMomentum) direction = slots[1] = Splat<V>(rule.momentum) * slots[1] + direction;
  return weight - Splat<V>(rule.lr) * direction;
}

// A NaN stays as it is.
template <typename V>
ZEROD_RULE_FUNCTION V Apply(const AssignRule& rule, V sum, V /*weight*/, V* /*slots*/) {
  const V value = Splat<V>(rule.factor) * sum;
  const V low = Splat<V>(rule.low);
  const V high = Splat<V>(rule.high);
  return IfGreater(value, high, high, IfGreater(low, value, low, value));
}
