#version 460
// Dense data, with no coordinates. An invocation moves 64 bytes, or converts 16 values.

#include "tile/job.glsl"
#include "tile/convert.glsl"

layout(constant_id = 0) const int FROM = U8;
layout(constant_id = 1) const int TO = U8;

JOB Job {
  Address from, to;
  int64_t count;
};

uvec4 load_four(Address at) {
  if (FROM == F32) return Four(at).value;
  uvec2 pairs = Two(at).value;
  return uvec4(from_half(pairs.x & 0xffffu, FROM), from_half(pairs.x >> 16, FROM),
               from_half(pairs.y & 0xffffu, FROM), from_half(pairs.y >> 16, FROM));
}

void store_four(Address at, uvec4 bits) {
  if (TO == F32) {
    Four(at).value = bits;
  } else {
    Two(at).value = uvec2(to_half(bits.x, TO) | to_half(bits.y, TO) << 16, to_half(bits.z, TO) | to_half(bits.w, TO) << 16);
  }
}

void main() {
  Job job = Job(job_address);
  const int WIDTH = FROM == TO ? 16 : 4;
  int64_t count = job.count;
  Address source = job.from, target = job.to;
  [[unroll]] for (int round = 0; round < 4; ++round) {
    // Neighbouring invocations take neighbouring pieces.
    int64_t first = ((int64_t(group_number()) * 4 + round) * GROUP_SIZE + thread()) * WIDTH;
    Address from = source + first * size_of(FROM), to = target + first * size_of(TO);
    if (first + WIDTH > count) continue;
    if (FROM == TO) {
      move_item(from, to, 16);
    } else {
      store_four(to, load_four(from));
    }
  }
  if (group_number() != 0 || thread() >= count % WIDTH) return;
  int64_t last = count - 1 - thread();
  if (FROM == TO) {
    move_item(source + last, target + last, 1);
  } else {
    store_float(target + last * size_of(TO), TO, load_float(source + last * size_of(FROM), 0, 0, FROM));
  }
}
