INSERT INTO jobs (key_hash, message_key, attributes, size, sent_at, seq, group_key, group_id, is_head, state, shard, due_at, changed_at, attempts, claim, last_error, last_claim_at, spez_format_1) VALUES
(-6839056963182649225, 'plain', '{"a":"b"}', 5, '2026-01-01T00:00:00Z', 0, NULL, NULL, NULL, 'ready', 7, '1970-01-01T00:00:00Z', '2026-01-01T00:00:00Z', NULL, NULL, NULL, NULL, true),
(2371133453085107221, 'abandoned', '', 9, '2026-01-01T00:00:01Z', 1, 'account-1', '07e998012c1137decdf3efbbb1c3ee6d', true, 'claimed', 5, '2026-01-01T00:00:09Z', '2026-01-01T00:00:02Z', 1, 77, NULL, NULL, true),
(1600601599791221249, 'second', '', 6, '2026-01-01T00:00:02Z', 2, 'account-1', '07e998012c1137decdf3efbbb1c3ee6d', NULL, 'parked', 1, '1970-01-01T00:00:00Z', '2026-01-01T00:00:03Z', NULL, NULL, NULL, NULL, true),
(2130910538659173402, 'later', '', 5, '2026-01-01T00:00:03Z', 3, NULL, NULL, NULL, 'waiting', 10, '9000-01-01T00:00:00Z', '2026-01-01T00:00:03Z', NULL, NULL, NULL, NULL, true),
(6712801127636183060, 'failed', '', 6, '2026-01-01T00:00:04Z', 4, 'account-1', NULL, false, 'dead', 4, '2026-01-01T00:00:04Z', '2026-01-01T00:00:08Z', 20, NULL, 'card declined', NULL, true),
(0, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2026-01-01T00:00:02Z', NULL);
