#include <cstring>

#include "fractals.h"
#include "global_memory.h"
#include "numbers.h"

namespace ascend_model {
namespace {

void Transpose(uint16_t* to, const uint16_t* from) {
  for (int row = 0; row < kSide; ++row) {
    for (int column = 0; column < kSide; ++column) {
      to[row * kSide + column] = from[column * kSide + row];
    }
  }
}

Global Advanced(const Global& place, int64_t bytes) {
  return {place.address == nullptr ? nullptr : place.address + bytes, place.bytes_left - bytes};
}

Local Advanced(const Local& place, int64_t bytes) {
  return {place.buffer, place.offset + bytes, place.end};
}

}  // namespace

void CopyToFractals(const Local& to, const Global& from, Type type,
                    const AscendC::Nd2NzParams& shape) {
  constexpr const char* kName = "DataCopy with Nd2NzParams";
  RequireCubeCore(kName);
  CheckRange(kName, "ndNum", shape.ndNum, 0, 4095);
  CheckRange(kName, "nValue", shape.nValue, 0, 16384);
  CheckRange(kName, "srcDValue", shape.srcDValue, 1, 65535);
  CheckRange(kName, "dstNzC0Stride", shape.dstNzC0Stride, 1, 16384);
  CheckRange(kName, "dstNzNStride", shape.dstNzNStride, 1, 16384);
  CheckRange(kName, "dstNzMatrixStride", shape.dstNzMatrixStride, shape.ndNum > 1, 65535);
  ++core.counts.copies;
  if (shape.nValue == 0 || shape.dValue == 0) {
    return;
  }
  const int64_t size = SizeOf(type);
  const Bursts rows{shape.dValue * size, shape.nValue, shape.srcDValue * size};
  const int64_t whole = rows.bytes / kBlock;
  const int64_t rest = rows.bytes % kBlock;
  const Blocks blocks{1, rows.count, shape.dstNzNStride, whole + (rest != 0), shape.dstNzC0Stride};
  for (int64_t matrix = 0; matrix < shape.ndNum; ++matrix) {
    Instruction instruction(kName, PIPE_MTE2, Memory::kL1);
    uint8_t* target =
        instruction.Write(Advanced(to, matrix * shape.dstNzMatrixStride * size), blocks);
    const uint8_t* source =
        ReadGlobal(instruction, Advanced(from, matrix * shape.srcNdMatrixStride * size), rows);
    for (int64_t row = 0; row < rows.count; ++row) {
      const uint8_t* in = source + row * rows.pitch;
      uint8_t* out = target + row * blocks.pitch * kBlock;
      for (int64_t line = 0; line < whole; ++line) {
        std::memcpy(out + line * blocks.outer_pitch * kBlock, in + line * kBlock, kBlock);
      }
      if (rest != 0) {
        uint8_t* last = out + whole * blocks.outer_pitch * kBlock;
        std::memset(last, 0, kBlock);
        std::memcpy(last, in + whole * kBlock, rest);
      }
    }
  }
}

void LoadFractals(const Local& to, const Local& from, Type type,
                  const AscendC::LoadData2DParams& shape) {
  Instruction instruction("LoadData", PIPE_MTE1, Memory::kL1);
  CheckRange(instruction.name, "repeatTimes", shape.repeatTimes, 1, 255);
  if (shape.sid != 0 || shape.addrMode != 0) {
    Fault("LoadData: sid and addrMode are reserved, and must be 0");
  }
  if (shape.ifTranspose && SizeOf(type) != 2) {
    Fault("LoadData transposes only 16-bit types");
  }
  const bool left = BufferOf(instruction.name, from.buffer).position == TPosition::A1;
  const Blocks read{kSide, shape.repeatTimes, shape.srcStride * kSide};
  const Blocks written{kSide, shape.repeatTimes, (shape.dstGap + 1) * kSide};
  const uint8_t* source = instruction.Read(Advanced(from, shape.startIndex * kFractalBytes), read);
  uint8_t* target =
      instruction.In(left ? Memory::kL0A : Memory::kL0B).Write(to, written, kFractalBytes);
  for (int64_t fractal = 0; fractal < shape.repeatTimes; ++fractal) {
    const uint8_t* in = source + fractal * read.pitch * kBlock;
    uint8_t* out = target + fractal * written.pitch * kBlock;
    if (shape.ifTranspose) {
      Transpose(reinterpret_cast<uint16_t*>(out), reinterpret_cast<const uint16_t*>(in));
    } else {
      std::memcpy(out, in, kFractalBytes);
    }
  }
  ++core.counts.copies;
}

void CopyFromFractals(const Global& to, const Local& from, Type type,
                      const AscendC::FixpipeParamsV220& shape) {
  constexpr const char* kName = "Fixpipe";
  RequireCubeCore(kName);
  CheckRange(kName, "nSize", shape.nSize, 1, 4095);
  CheckRange(kName, "mSize", shape.mSize, 1, 8192);
  CheckRange(kName, "dstStride", shape.dstStride, 1, UINT32_MAX);
  CheckRange(kName, "ndNum", shape.ndNum, 1, 65535);
  if (shape.ndNum > 1) {
    CheckRange(kName, "srcNdStride", shape.srcNdStride, 1, 512);
    CheckRange(kName, "dstNdStride", shape.dstNdStride, 1, 65535);
  }
  if (shape.quantPre != (type == Type::kHalf    ? F322F16
                         : type == Type::kFloat ? NoQuant
                                                : F322BF16)) {
    Fault("Fixpipe: quantPre does not match the type of the target");
  }
  ++core.counts.copies;
  const int64_t size = SizeOf(type);
  const int64_t columns = shape.nSize;
  const bool rectified = shape.reluEn;
  const Bursts rows{columns * size, shape.mSize, shape.dstStride * size};
  const Blocks blocks{rows.count * kProductRowBytes / kBlock, CeilDiv(columns, kSide),
                      shape.srcStride * kProductRowBytes / kBlock};
  for (int64_t matrix = 0; matrix < shape.ndNum; ++matrix) {
    Instruction instruction(kName, PIPE_FIX, Memory::kL0C);
    const uint8_t* source = instruction.Read(Advanced(from, matrix * shape.srcNdStride * 1024),
                                             blocks, kProductRowBytes);
    uint8_t* target =
        WriteGlobal(instruction, Advanced(to, matrix * shape.dstNdStride * size), rows);
    Dispatch<float, Half, Bfloat16>(type, [&](auto sample) {
      using T = decltype(sample);
      for (int64_t row = 0; row < rows.count; ++row) {
        T values[4096];
        for (int64_t panel = 0; panel < blocks.count; ++panel) {
          const uint8_t* in = source + panel * blocks.pitch * kBlock + row * kProductRowBytes;
          for (int64_t column = 0; column < kSide; ++column) {
            const float value = reinterpret_cast<const float*>(in)[column];
            values[panel * kSide + column] = Narrow<T>(rectified ? Larger(value, 0.0f) : value);
          }
        }
        std::memcpy(target + row * rows.pitch, values, rows.bytes);
      }
    });
  }
}

}  // namespace ascend_model
