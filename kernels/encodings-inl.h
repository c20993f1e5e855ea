// The math of every encoding, for one row, over a type V: a signed 16-bit integer, or a vector of
// them. It works on the halves of floats, of which twice as many fit in a vector.
//
// As with rules-inl.h, each backend includes this file inside its own namespace, after
// kernels/encodings.h, and after it has declared ZEROD_RULE_FUNCTION and a type `Shorts` for V.
// That has the operators + - * & | ^, which wrap around, and the functions of kernels/short.h.
//
// A `Share` is the part of a row that the calling thread holds. Past the array's end it is zeros.
//   size(), kMostSize          how many Shorts that is
//   Lanes(), Index(i)          their sum says where in the row the elements of the i-th are
//   Get(values, i), Set        the halves of floats
//   Load(codes, i), Store      codes of 16 bits, or of 8 with their sign extended
//   Largest(Shorts), Any(mask) over all lanes, and all threads that hold the row

struct FloatHalves {
  Shorts low;
  Shorts high;
};

constexpr int kSignBit = 0x8000;
constexpr int kHighInfinity = 0x7F80;
constexpr int kHighQuietBit = 0x0040;
// Rounding leaves no NaN above this one, so that none can reach the sign.
constexpr int kHighNan = kHighInfinity | kHighQuietBit;

ZEROD_RULE_FUNCTION Shorts Magnitude(Shorts high) { return high & Short(0x7FFF); }

template <typename Share>
ZEROD_RULE_FUNCTION Shorts NoiseOf(const Share& share, Noise noise, size_t i) {
  const Shorts stride = Short(noise.stride);
  return (Short(noise.first) + share.Lanes() * stride) + Short(share.Index(i)) * stride;
}

// Returns -1 where a value with that unsigned fraction of 2^16 is rounded up, and otherwise 0.
ZEROD_RULE_FUNCTION Shorts RoundsUp(Shorts fraction, Shorts noise) {
  return Greater(fraction ^ Short(kSignBit), noise);
}

template <typename Share>
ZEROD_RULE_FUNCTION void DecodeBFloat16(const Share& share, const int16_t* codes, float* values) {
  for (size_t i = 0; i < share.size(); ++i) share.Set(Short(0), share.Load(codes, i), values, i);
}

template <typename Share>
ZEROD_RULE_FUNCTION void EncodeBFloat16(const Share& share, const float* values, Noise noise,
                                        int16_t* codes) {
  for (size_t i = 0; i < share.size(); ++i) {
    const auto [low, high] = share.template Get<FloatHalves>(values, i);
    const Shorts up = RoundsUp(low, NoiseOf(share, noise, i));
    const Shorts rounded = Least(Least(Magnitude(high), Short(kHighNan)) - up, Short(kHighNan));
    share.Store(rounded | (high & Short(kSignBit)), codes, i);
  }
}

// A float's level is its exponent and three more bits. A code counts levels up from the row's base,
// which the header holds. If the row has a negative value, so does the header's top bit, and each
// code then has a sign and spans 16 octaves. Otherwise it spans 32, as squares need. Below its span
// a signed value becomes 0, but an unsigned one takes the lowest code, since rules divide by it.
template <typename Share>
ZEROD_RULE_FUNCTION void DecodeBlock8(const Share& share, const int8_t* codes, RowHeader header,
                                      float* values) {
  const int sign_bit = header & kSignBit;
  for (size_t i = 0; i < share.size(); ++i) {
    const Shorts code = share.Load(codes, i);
    const Shorts level = code & Short(sign_bit != 0 ? 0x7F : 0xFF);
    const Shorts magnitude = ShiftUp<4>(level + Short(header)) & Greater(level, Short(0));
    share.Set(Short(0), magnitude | (code & Short(sign_bit)), values, i);
  }
}

template <typename Share>
ZEROD_RULE_FUNCTION RowHeader EncodeBlock8(const Share& share, const float* values, Noise noise,
                                           int8_t* codes) {
  Shorts levels[Share::kMostSize];
  Shorts signs[Share::kMostSize];
  Shorts top = Short(0);
  Shorts any_sign = Short(0);
  for (size_t i = 0; i < share.size(); ++i) {
    const auto [low, high] = share.template Get<FloatHalves>(values, i);
    const Shorts up = RoundsUp(ShiftUp<12>(high) | ShiftDown<4>(low), NoiseOf(share, noise, i));
    levels[i] = Least(ShiftDown<4>(Magnitude(high)) - up, Short(kHighNan >> 4));
    signs[i] = Greater(Short(0), high) & Short(0x80);
    top = Most(top, levels[i]);
    any_sign = any_sign | signs[i];
  }
  const bool is_signed = share.Any(Greater(any_sign, Short(0)));
  const int above_span = share.Largest(top) - (is_signed ? 0x7F : 0xFF);
  const int base = above_span > 0 ? above_span : 0;
  for (size_t i = 0; i < share.size(); ++i) {
    const Shorts lowest = Least(levels[i], Short(is_signed ? 0 : 1));
    share.Store(Most(levels[i] - Short(base), lowest) | signs[i], codes, i);
  }
  return base | (is_signed ? kSignBit : 0);
}

// A remainder says by how many units in the last place the master is further from zero than its
// weight. That is the master's low half, read as a signed number, except that a tie which was
// rounded down has 32,768.
struct Split {
  Shorts weight;
  Shorts low;                  // It is 0 for a NaN.
  Shorts is_tie_rounded_down;  // -1 or 0
};

// The weight has the bits of FromFloat<BFloat16>.
ZEROD_RULE_FUNCTION Split SplitMaster(FloatHalves master) {
  const Shorts largest_number = Short(kHighInfinity - 1) - Equal(master.low, Short(0));
  const Shorts is_nan = Greater(Magnitude(master.high), largest_number);
  const Shorts low = Unless(is_nan, master.low);
  const Shorts up = RoundsUp(low, Short(0) - (master.high & Short(1)));
  return {(master.high - up) | (is_nan & Short(kHighQuietBit)), low,
          Unless(up, Equal(low, Short(kSignBit)))};
}

// Ties round to the even weight from both sides, so a remainder has one value more than 16 bits
// hold. That one borrows a code which no other element of the row has. The header says which.
constexpr int kFirstBorrowedCode = 0x4321;

template <typename Share>
ZEROD_RULE_FUNCTION void DecodeRemainder16(const Share& share, const int16_t* weights,
                                           const int16_t* codes, RowHeader header, float* values) {
  const int borrowed = kFirstBorrowedCode + header;
  for (size_t i = 0; i < share.size(); ++i) {
    const Shorts code = share.Load(codes, i);
    const Shorts low = code ^ (Equal(code, Short(borrowed)) & Short(borrowed ^ kSignBit));
    share.Set(low, share.Load(weights, i) + Greater(Short(0), code), values, i);
  }
}

template <typename Share>
ZEROD_RULE_FUNCTION RowHeader EncodeRemainder16(const Share& share, const float* values,
                                                int16_t* weights, int16_t* codes) {
  // This shortcut is right for all but one row in a hundred.
  Shorts is_unusual = Short(0);
  for (size_t i = 0; i < share.size(); ++i) {
    const auto [low, high] = share.template Get<FloatHalves>(values, i);
    share.Store(high - Greater(Short(0), low), weights, i);
    share.Store(low, codes, i);
    is_unusual = is_unusual | Equal(low, Short(kSignBit)) | Equal(low, Short(kFirstBorrowedCode)) |
                 Greater(Magnitude(high), Short(kHighInfinity - 1));
  }
  if (!share.Any(is_unusual)) return 0;
  for (int borrowed = kFirstBorrowedCode;; ++borrowed) {
    Shorts is_taken = Short(0);
    for (size_t i = 0; i < share.size(); ++i) {
      const Split split = SplitMaster(share.template Get<FloatHalves>(values, i));
      share.Store(split.weight, weights, i);
      share.Store(split.low ^ (split.is_tie_rounded_down & Short(borrowed ^ kSignBit)), codes, i);
      is_taken = is_taken | Equal(split.low, Short(borrowed));
    }
    if (!share.Any(is_taken)) return borrowed - kFirstBorrowedCode;
  }
}

// Codes of -127 to 127 that are so far apart stop just short of either tie. The decoded master
// therefore rounds to the same weight.
constexpr int kRemainderGap = 258;

template <typename Share>
ZEROD_RULE_FUNCTION void DecodeRemainder8(const Share& share, const int16_t* weights,
                                          const int8_t* codes, float* values) {
  for (size_t i = 0; i < share.size(); ++i) {
    const Shorts low = share.Load(codes, i) * Short(kRemainderGap);
    share.Set(low, share.Load(weights, i) + Greater(Short(0), low), values, i);
  }
}

template <typename Share>
ZEROD_RULE_FUNCTION void EncodeRemainder8(const Share& share, const float* values, Noise noise,
                                          int16_t* weights, int8_t* codes) {
  const Shorts gap = Short(kRemainderGap);
  for (size_t i = 0; i < share.size(); ++i) {
    const Split split = SplitMaster(share.template Get<FloatHalves>(values, i));
    const Shorts remainder = split.low + split.is_tie_rounded_down;
    // This division may be one short for a multiple of the gap, which the rounding then adds.
    const Shorts whole =
        HighProduct(remainder ^ Short(kSignBit), Short(0x10000 / kRemainderGap)) - Short(127);
    const Shorts threshold = HighProduct(NoiseOf(share, noise, i) ^ Short(kSignBit), gap);
    share.Store(split.weight, weights, i);
    share.Store(whole - Greater(remainder - whole * gap, threshold), codes, i);
  }
}
