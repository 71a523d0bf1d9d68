ALTER TABLE "jobs" ADD COLUMN worker text;
ALTER TABLE "jobs" ADD COLUMN errors text;
CREATE TABLE "jobs_spez_finished" (
  key_hash bigint NOT NULL,
  message_key varchar(1024) NOT NULL,
  payload bytea,
  attributes text,
  size bigint,
  sent_at spanner.commit_timestamp,
  group_key varchar(1024),
  changed_at spanner.commit_timestamp,
  attempts bigint,
  spez_format_1 boolean,
  errors text,
  worker text,
  expires_at timestamptz,
  PRIMARY KEY (key_hash, message_key)
) TTL INTERVAL '0 days' ON expires_at;
ALTER TABLE "jobs" ADD CONSTRAINT "jobs_use_spez_queue_sql" CHECK (message_key = '' OR (state IS NOT NULL AND shard IS NOT NULL AND due_at IS NOT NULL AND seq IS NOT NULL AND spez_format_1 IS NOT NULL));
