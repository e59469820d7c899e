// One group's share of an attention job: its sequence, its queries and its keys.

struct Operand {
  Address data;
  int64_t batch_strides[5];
  int64_t head_stride, row_stride, column_stride, page_stride;
  int dtype, is_aligned;
};

JOB Job {
  Operand q, k, v, result, lse, mask, alibi_slopes, sinks, biases[2];
  Operand q_offsets, kv_offsets, kv_lengths, page_table;
  int64_t batch[5];
  int64_t entries, tiles, rows, keys, pages, most_rows, most_keys, left, right, first_position;
  int64_t states;
  Address state_values, state_maxes, state_sums, fault;
  Divisor page_divisor;
  int page_size, has_first_position, heads, kv_heads, d, dv, tile, splits;
  float scale, softcap;
  int has_addends, may_hide_keys, parts;
};

struct Block {
  uint coordinates[5];
  int64_t first_row, first_key;  // Within packed tensors.
  int64_t first_position, first_state;
  int rows, keys, group, kv_head, split;
  int first_query, queries;  // There are none if the group has no work.
  int key_begin, key_end;
};

Job job;
Block block;

Address start_of(Operand operand) {
  int64_t offset = 0;
  [[unroll]] for (int axis = 0; axis < 5; ++axis) offset += int64_t(block.coordinates[axis]) * operand.batch_strides[axis];
  return operand.data + offset;
}

int head_of(int query) { return block.kv_head * block.group + (block.first_query + query) % block.group; }
int row_of(int query) { return (block.first_query + query) / block.group; }

// A query's row in a padded tensor, and in one that is laid out like q.
Address padded_row(Operand operand, int query) {
  return start_of(operand) + head_of(query) * operand.head_stride + row_of(query) * operand.row_stride;
}

Address query_row(Operand operand, int query) {
  return padded_row(operand, query) + block.first_row * operand.row_stride;
}

// It is zero if the page does not exist.
Address key_row(Operand operand, int key) {
  Address start = start_of(operand) + block.kv_head * operand.head_stride;
  if (job.page_table.data == 0) return start + (block.first_key + key) * operand.row_stride;
  int slot = int(divide(uint(key), job.page_divisor));
  int64_t page = load_index(start_of(job.page_table) + slot * job.page_table.column_stride, job.page_table.dtype);
  if (page >= 0 && page < job.pages) return start + page * operand.page_stride + (key - slot * job.page_size) * operand.row_stride;
  report(BAD_PAGE, page, job.pages);
  return 0ul;
}

// The first key that a query sees, and the one after its last.
ivec2 keys_seen(int query) {
  int64_t position = block.first_position + row_of(query);
  return ivec2(clamp(i64vec2(position - job.left, position + job.right + 1), 0l, int64_t(block.keys)));
}

int64_t offset_at(Operand offsets, uint entry) {
  return load_index(offsets.data + int64_t(entry) * offsets.batch_strides[0], offsets.dtype);
}

// The part of `total` tokens that a sequence has. It is empty if the offsets are wrong.
i64vec2 span_of(Operand offsets, uint entry, int64_t total) {
  if (offsets.data == 0) return i64vec2(0, total);
  i64vec2 span = i64vec2(offset_at(offsets, entry), offset_at(offsets, entry + 1));
  if (span.x >= 0 && span.x <= span.y && span.y <= total) return span;
  report(BAD_OFFSETS, span.x < 0 ? span.x : span.y, total);
  return i64vec2(0);
}

// Packed sequence i starts at this tile.
int first_tile(uint entry) {
  int64_t offset = offset_at(job.q_offsets, entry);
  return (offset < 0 || offset > job.rows ? 0 : int(offset) * block.group / job.tile) + int(entry);
}

// The search for a sequence trusts the offsets to rise, and may pass over one that does not.
void check_offsets() {
  for (uint entry = thread(); entry < job.entries; entry += GROUP_SIZE) {
    i64vec2 span = span_of(job.q_offsets, entry, job.rows);
    if (entry == 0 && span.x != 0) report(BAD_OFFSETS, span.x, job.rows);
    if (entry + 1 == job.entries && span.y != job.rows) report(BAD_OFFSETS, span.y, job.rows);
  }
}

// Every invocation calls it first. Splits are cut at multiples of `key_step`.
bool find_block(int key_step) {
  job = Job(job_address);
  uint tiles = uint(job.tiles), unsplit = group_number() / job.splits;
  block.group = job.heads / job.kv_heads;
  block.split = int(group_number() % job.splits);
  // The last queries come first: under a causal mask they have the most work.
  int tile = int(tiles - 1 - unsplit % tiles);
  block.kv_head = int(unsplit / tiles % job.kv_heads);
  uint entry = unsplit / tiles / job.kv_heads;
  bool is_packed = job.q_offsets.data != 0;
  if (is_packed) {
    if (group_number() == 0) check_offsets();
    for (uint end = uint(job.entries); entry + 1 < end;) {
      uint middle = (entry + end) / 2;
      if (first_tile(middle) <= tile) entry = middle; else end = middle;
    }
    tile -= first_tile(entry);
  }
  uint rest = entry;
  [[unroll]] for (int axis = 4; axis >= 0; --axis) {
    block.coordinates[axis] = rest % uint(job.batch[axis]);
    rest /= uint(job.batch[axis]);
  }

  i64vec2 rows = span_of(job.q_offsets, entry, job.rows), room = span_of(job.kv_offsets, entry, job.keys);
  int64_t most_keys = min(room.y - room.x, job.most_keys);
  int64_t keys = job.kv_lengths.data != 0 ? load_index(start_of(job.kv_lengths), job.kv_lengths.dtype) : room.y - room.x;
  block.rows = int(rows.y - rows.x);
  if (keys < 0 || keys > most_keys || block.rows > job.most_rows) {
    bool has_many_rows = block.rows > job.most_rows;
    report(BAD_LENGTH, has_many_rows ? block.rows : keys, has_many_rows ? job.most_rows : most_keys);
    return false;
  }
  int64_t left = int64_t(block.rows) * block.group - int64_t(tile) * job.tile;
  if (tile < 0 || left <= 0) return false;

  block.keys = int(keys);
  block.first_row = rows.x;
  block.first_key = room.x;
  block.first_query = tile * job.tile;
  block.queries = int(min(left, int64_t(job.tile)));
  block.first_position = job.has_first_position != 0 ? job.first_position : keys - block.rows;
  block.first_state = (is_packed ? rows.x : int64_t(entry) * job.rows) * job.heads;
  int begin = keys_seen(0).x, end = keys_seen(block.queries - 1).y;
  int share = (max(end - begin, 0) + job.splits * key_step - 1) / (job.splits * key_step) * key_step;
  block.key_begin = begin + block.split * share;
  block.key_end = min(block.key_begin + share, end);
  return true;
}
