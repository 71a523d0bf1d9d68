CREATE TABLE IF NOT EXISTS "jobs" (
  key_hash bigint NOT NULL,
  message_key varchar(1024) NOT NULL,
  payload bytea,
  attributes text,
  size bigint,
  sent_at spanner.commit_timestamp,
  seq bigint,
  group_key varchar(1024),
  group_id varchar(32),
  is_head boolean,
  state varchar(16),
  shard bigint,
  due_at timestamptz,
  changed_at spanner.commit_timestamp,
  attempts bigint,
  claim bigint,
  last_error text,
  last_claim_at spanner.commit_timestamp,
  spez_format_1 boolean,
  PRIMARY KEY (key_hash, message_key)
);
CREATE INDEX IF NOT EXISTS "jobs_by_state" ON "jobs" (state, shard, due_at, changed_at, seq) INCLUDE (sent_at, size, group_id, is_head, attempts) WHERE state IS NOT NULL;
CREATE INDEX IF NOT EXISTS "jobs_by_group" ON "jobs" (group_id, sent_at, seq) INCLUDE (size) WHERE group_id IS NOT NULL;
