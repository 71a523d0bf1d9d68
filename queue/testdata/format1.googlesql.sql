CREATE TABLE IF NOT EXISTS `jobs` (
  key_hash INT64 NOT NULL,
  message_key STRING(1024) NOT NULL,
  payload BYTES(MAX),
  attributes STRING(MAX),
  size INT64,
  sent_at TIMESTAMP OPTIONS (allow_commit_timestamp=true),
  seq INT64,
  group_key STRING(1024),
  group_id STRING(32),
  is_head BOOL,
  state STRING(16),
  shard INT64,
  due_at TIMESTAMP,
  changed_at TIMESTAMP OPTIONS (allow_commit_timestamp=true),
  attempts INT64,
  claim INT64,
  last_error STRING(MAX),
  last_claim_at TIMESTAMP OPTIONS (allow_commit_timestamp=true),
  spez_format_1 BOOL
) PRIMARY KEY (key_hash, message_key);
CREATE NULL_FILTERED INDEX IF NOT EXISTS `jobs_by_state` ON `jobs` (state, shard, due_at, changed_at, seq) STORING (sent_at, size, group_id, is_head, attempts);
CREATE NULL_FILTERED INDEX IF NOT EXISTS `jobs_by_group` ON `jobs` (group_id, sent_at, seq) STORING (size);
