CREATE TABLE spez_feeds (feed STRING(MAX) NOT NULL, format_version INT64 NOT NULL, source STRING(MAX) NOT NULL) PRIMARY KEY (feed);
CREATE TABLE spez_replicas (feed STRING(MAX) NOT NULL, replica STRING(MAX) NOT NULL, scope STRING(MAX) NOT NULL, renewed_at TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true), lease_ms INT64 NOT NULL) PRIMARY KEY (feed, replica);
CREATE TABLE spez_units (feed STRING(MAX) NOT NULL, kind STRING(MAX) NOT NULL, table_name STRING(MAX) NOT NULL, part STRING(MAX) NOT NULL, owner STRING(MAX) NOT NULL, token INT64 NOT NULL, seq INT64 NOT NULL, position STRING(MAX) NOT NULL) PRIMARY KEY (feed, kind, table_name, part);
CREATE TABLE spez_rejects (feed STRING(MAX) NOT NULL, table_name STRING(MAX) NOT NULL, event_id STRING(MAX) NOT NULL, row_key BYTES(MAX) NOT NULL, row_key_text STRING(MAX) NOT NULL, committed_at TIMESTAMP NOT NULL, reason STRING(MAX) NOT NULL) PRIMARY KEY (feed, table_name, event_id);
CREATE TABLE backfilling (ID INT64 NOT NULL, Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID DESC);
CREATE TABLE sharded (ID INT64 NOT NULL, Shard INT64, Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID);
CREATE INDEX by_shard ON sharded (Shard, Timestamp);
INSERT backfilling (ID, Timestamp) VALUES (11, '2020-01-01T00:00:00Z'), (10, '2020-01-01T00:00:00Z'), (0, '2020-01-01T00:00:00Z');
INSERT sharded (ID, Shard, Timestamp) VALUES (12, 7, '2020-01-02T00:00:00Z'), (1, 7, '2020-01-04T00:00:00Z'), (13, NULL, '2020-01-04T00:00:00Z'), (2, NULL, '2020-01-06T00:00:00Z'), (3, 8, '2020-01-02T00:00:00Z');
INSERT spez_feeds (feed, format_version, source) VALUES ('default', 1, '{}'), ('streaming', 1, '{"stream":"changes","tables":["backfilling","sharded"],"snapshotted":["backfilling","sharded"]}');
INSERT spez_replicas (feed, replica, scope, renewed_at, lease_ms) VALUES ('default', 'gone-abcdefgh', '0123456789abcdef', '2020-01-07T00:00:00Z', 10000);
INSERT spez_units (feed, kind, table_name, part, owner, token, seq, position) VALUES
('default', 'scan', 'backfilling', '', 'gone-abcdefgh', 42, 3, '{"until":"2020-01-07T00:00:00Z","key":"cwIxMA==","backfill":true}'),
('default', 'scan', 'sharded', '', '', 43, 0, '{"time":"2020-01-01T00:00:00Z","shards":{"column":"Shard","values":["7","null"],"except":true}}'),
('default', 'shard', 'sharded', '7', '', 44, 0, '{"time":"2020-01-03T00:00:00Z","shards":{"column":"Shard","values":["7"]}}'),
('default', 'shard', 'sharded', 'null', '', 45, 0, '{"time":"2020-01-05T00:00:00Z","shards":{"column":"Shard","values":["null"]}}'),
('streaming', 'partition', '', 'parent', '', 46, 0, '{"time":"2026-01-02T00:00:00Z","until":"2026-01-02T00:00:00.000001Z","sent":[{"transaction":"t","record":1,"mods":2}]}'),
('streaming', 'partition', '', 'child', '', 47, 0, '{"time":"2026-01-02T00:00:00Z","parents":[{"kind":"partition","part":"parent"}]}'),
('streaming', 'snapshot', '', '', '', 48, 0, '{"barrier":"2026-01-02T00:00:00Z","tables":["sharded"],"key":"cwIxMA=="}');
INSERT spez_rejects (feed, table_name, event_id, row_key, row_key_text, committed_at, reason) VALUES ('default', 'backfilling', 'an-id', b's\x0210', 'ID=10', '2020-01-01T00:00:00Z', 'too large');
