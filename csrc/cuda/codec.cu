// Quantised blocks, as fedserve/blocks.py defines them, into `count` values: one to a thread.

__global__ void __launch_bounds__(THREADS)
    decode_blocks(const unsigned char* blocks, int bits, Index count, float* out) {
  const Index index = (Index)blockIdx.x * THREADS + threadIdx.x;
  if (index >= count) return;
  const int code_bytes = 8 * bits, place = index % 64;
  const unsigned char* block = blocks + index / 64 * (2 + code_bytes);
  const float scale = __int_as_float((int)((unsigned)(block[0] | block[1] << 8) << 16));
  const int byte = (signed char)block[2 + place % code_bytes];
  const int code = bits == 8 ? byte : place < 32 ? ((byte & 15) ^ 8) - 8 : byte >> 4;
  out[index] = code * scale;
}
