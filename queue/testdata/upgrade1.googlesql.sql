ALTER TABLE `jobs` ADD COLUMN worker STRING(MAX);
ALTER TABLE `jobs` ADD COLUMN errors STRING(MAX);
CREATE TABLE `jobs_spez_finished` (
  key_hash INT64 NOT NULL,
  message_key STRING(1024) NOT NULL,
  payload BYTES(MAX),
  attributes STRING(MAX),
  size INT64,
  sent_at TIMESTAMP OPTIONS (allow_commit_timestamp=true),
  group_key STRING(1024),
  changed_at TIMESTAMP OPTIONS (allow_commit_timestamp=true),
  attempts INT64,
  spez_format_1 BOOL,
  errors STRING(MAX),
  worker STRING(MAX),
  expires_at TIMESTAMP
) PRIMARY KEY (key_hash, message_key), ROW DELETION POLICY (OLDER_THAN(expires_at, INTERVAL 0 DAY));
ALTER TABLE `jobs` ADD CONSTRAINT `jobs_use_spez_queue_sql` CHECK (message_key = '' OR (state IS NOT NULL AND shard IS NOT NULL AND due_at IS NOT NULL AND seq IS NOT NULL AND spez_format_1 IS NOT NULL));
