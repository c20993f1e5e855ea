// The per-element math of every rule, over a value type V: a float, or a vector of them.
//
// A function is compiled for the instruction set in force where it is defined, so this file has no
// include guard: each backend includes it inside its own namespace, after kernels/rules.h and after
// it has declared
//   ZEROD_RULE_FUNCTION   the qualifiers of these functions
//   Splat<V>(float)       a V with that value in every lane
//   Sqrt(V)
// Sqrt and V's + - * / must each round once, as IEEE 754 says. Backends then agree bit for bit.

template <typename V>
ZEROD_RULE_FUNCTION V Gradient(const GradientTerms& terms, V sum, V weight) {
  const V gradient = Splat<V>(terms.sum_factor) * sum;
  return terms.l2_decay == 0 ? gradient : gradient + Splat<V>(terms.l2_decay) * weight;
}

// Each Apply updates the rule's kSlots `slots` and returns the new weight.

template <typename V>
ZEROD_RULE_FUNCTION V Apply(const AdamRule& rule, V sum, V weight, V* slots) {
  const V gradient = Gradient(rule.gradient, sum, weight);
  V& exp_avg = slots[0];
  V& exp_avg_sq = slots[1];
  exp_avg = Splat<V>(rule.beta1) * exp_avg + Splat<V>(rule.one_minus_beta1) * gradient;
  exp_avg_sq =
      Splat<V>(rule.beta2) * exp_avg_sq + Splat<V>(rule.one_minus_beta2) * gradient * gradient;
  const V denominator = Sqrt(exp_avg_sq) * Splat<V>(rule.root_correction) + Splat<V>(rule.eps);
  return Splat<V>(rule.weight_factor) * weight - Splat<V>(rule.step_size) * exp_avg / denominator;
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
