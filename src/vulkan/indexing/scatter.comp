#version 460
// The passes of gpu::ScatterJob.

#include "tile/job.glsl"
#include "tile/walk.glsl"
#include "tile/convert.glsl"
#include "elementwise/ops.glsl"
#include "indexing/reduce.glsl"

JOB Job {
  Walk walk;
  Strided values, table, index, heads, links, position;
  int64_t bound;
  int64_t table_stride, heads_stride, values_stride, links_stride;
  uint64_t constant;
  Address fault;
  int64_t size;
  int pass, reduce;
};

const int CLEAR = 0, LINK = 1, SORT = 2;
const int END = -1;

Job job;
Address links;  // Of this line's first update.

Int next(int position) { return Int(links + position * job.links_stride); }
Int first(int head) { return Int(links + head * job.links_stride + 4); }

// Appends the two runs that begin at `left` to `tail`, in order, and returns what follows them.
int merge_runs(int left, uint length, inout Int tail) {
  int right = left;
  uint in_left = 0, in_right = length;
  for (; in_left < length && right != END; ++in_left) right = next(right).value;
  while (in_left > 0 || (in_right > 0 && right != END)) {
    bool takes_left = in_left > 0 && (in_right == 0 || right == END || left < right);
    tail.value = takes_left ? left : right;
    tail = next(takes_left ? left : right);
    if (takes_left) {
      left = tail.value;
      --in_left;
    } else {
      right = tail.value;
      --in_right;
    }
  }
  return right;
}

// A merge sort from the bottom up, which needs no stack. It sets first(head).
void sort_list(int head) {
  first(head).value = head;
  for (uint length = 1, merges = 0; merges != 1; length *= 2) {
    Int tail = first(head);
    int rest = tail.value;
    for (merges = 0; rest != END; ++merges) rest = merge_runs(rest, length, tail);
    tail.value = END;
  }
}

// Joins a list's updates, in order, with the element at `to`. `values` is the line's start.
void reduce_list(int head, Address values, Address to) {
  int dtype = job.table.dtype, size = int(job.size), type = compute_type(dtype);
  uint64_t total = widen(load_bits(to, size), dtype);
  int64_t count = 1;
  for (int position = first(head).value; position != END; position = next(position).value, ++count) {
    // Where the table holds running totals, the values are narrower than it.
    uint64_t bits = job.values.data == 0 ? job.constant : load_bits(values + position * job.values_stride, size_of(job.values.dtype));
    uint64_t value = widen(bits, job.values.dtype);
    // With constant ops, the compiler leaves out all the others.
    total = job.reduce == PRODUCT ? apply(MUL, type, total, value)
          : job.reduce == LEAST ? apply(MINIMUM, type, total, value)
          : job.reduce == GREATEST ? apply(MAXIMUM, type, total, value) : apply(ADD, type, total, value);
  }
  store_bits(to, size, narrow(job.reduce == MEAN ? mean_of(total, count, dtype) : total, type, dtype));
}

void main() {
  job = Job(job_address);
  if (invocation_number() >= job.walk.count) return;
  locate(job.walk, invocation_number());
  int64_t entry = load_index(address_in(job.index), job.index.dtype);
  if (entry < 0 || entry >= job.bound) {
    report(BAD_INDEX, entry, job.bound);
    return;
  }
  int position = int(address_in(job.position));
  Int head = Int(address_in(job.heads) + entry * job.heads_stride);
  links = address_in(job.links) - position * job.links_stride;
  Address to = address_in(job.table) + entry * job.table_stride;

  if (job.pass == CLEAR) {
    head.value = END;
  } else if (job.pass == LINK && job.reduce == NONE) {
    atomicMax(head.value, position);
  } else if (job.pass == LINK) {
    next(position).value = atomicExchange(head.value, position);
  } else if (head.value != position) {
    return;  // Of the updates to one destination, exactly one goes on.
  } else if (job.pass == SORT) {
    sort_list(position);
  } else if (job.reduce != NONE) {
    reduce_list(position, address_in(job.values) - position * job.values_stride, to);
  } else if (job.values.data == 0) {
    store_bits(to, int(job.size), job.constant);
  } else {
    move_item(address_in(job.values), to, int(job.size));
  }
  check_loops();
}
