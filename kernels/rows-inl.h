// Decodes and encodes a row in the host's memory. It is included as encodings-inl.h is.

#include "kernels/encodings-inl.h"

template <typename Share>
ZEROD_RULE_FUNCTION void DecodeRow(const Share& share, const EncodedArray& array, size_t begin,
                                   float* values) {
  switch (array.encoding) {
    case Encoding::kFloat32:
      return void(std::copy_n(array.Codes<float>(begin), array.RowSize(begin), values));
    case Encoding::kBFloat16:
      return DecodeBFloat16(share, array.Codes<int16_t>(begin), values);
    case Encoding::kBlock8:
      return DecodeBlock8(share, array.Codes<int8_t>(begin), array.Header(begin), values);
    case Encoding::kRemainder16:
      return DecodeRemainder16(share, array.Weights(begin), array.Codes<int16_t>(begin),
                               array.Header(begin), values);
    case Encoding::kRemainder8:
      return DecodeRemainder8(share, array.Weights(begin), array.Codes<int8_t>(begin), values);
  }
}

template <typename Share>
ZEROD_RULE_FUNCTION void EncodeRow(const Share& share, const EncodedArray& array, size_t begin,
                                   const float* values, Noise noise) {
  switch (array.encoding) {
    case Encoding::kFloat32:
      return void(std::copy_n(values, array.RowSize(begin), array.Codes<float>(begin)));
    case Encoding::kBFloat16:
      return EncodeBFloat16(share, values, noise, array.Codes<int16_t>(begin));
    case Encoding::kBlock8:
      array.Header(begin) = EncodeBlock8(share, values, noise, array.Codes<int8_t>(begin));
      return;
    case Encoding::kRemainder16:
      array.Header(begin) =
          EncodeRemainder16(share, values, array.Weights(begin), array.Codes<int16_t>(begin));
      return;
    case Encoding::kRemainder8:
      return EncodeRemainder8(share, values, noise, array.Weights(begin),
                              array.Codes<int8_t>(begin));
  }
}
