INSERT INTO jobs (key_hash, message_key, state, shard, seq, due_at, changed_at, sent_at, size, attributes, payload, spez_format_1) VALUES
  (1, '', '_control', 0, 0, '9999-01-01T00:00:00Z', '1970-01-01T00:00:00Z', '2026-01-01T00:00:00Z', NULL,
    '{"paused":true,"rate":20,"per":60000000000,"in_flight":5,"keep":3600000000000,"version":1,"upgraded":true}', NULL, TRUE),
  (8908523020745054051, 'report', '_cron', 0, 0, '2999-01-01T05:00:00Z', '2026-01-01T00:00:00Z', NULL, 150,
    '{"version":1,"cron":"0 6 * * *","time_zone":"Europe/Berlin","missed":"all","kind":"k","attributes":{"a":"b"},"group":"g","next":"2999-01-01T05:00:00Z"}', b'p', TRUE),
  (2777268578405861175, 'paid', '_taken', 7, 0, '2999-01-01T00:00:00Z', '2026-01-01T00:00:00Z', '2026-01-01T00:00:00Z', NULL, NULL, NULL, TRUE);
INSERT INTO jobs_spez_finished (key_hash, message_key, payload, attributes, size, group_key, sent_at, changed_at, attempts, errors, worker, expires_at, spez_format_1) VALUES
  (2777268578405861175, 'paid', b'p', '', 5, '', '2026-01-01T00:00:00Z', '2026-01-01T00:00:02Z', 2,
    '[{"attempt":1,"time":"2027-01-01T00:00:01Z","error":"declined"}]', '0 till 3', '2999-01-01T00:00:00Z', TRUE);
