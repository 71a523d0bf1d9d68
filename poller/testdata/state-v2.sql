INSERT spez_feeds (feed, format_version, source) VALUES
('default', 2, '{"stream":"changes","tables":["a","b"],"snapshotted":["a","b"]}'),
('default#ties', 1, '{"hash_keys":{"a":"key1"}}'),
('default#wanted', 1, '"2026-01-03T00:00:00Z"'),
('default#table:a', 1, '{"name":"A","shaping":{"digest":"d1","replica":"r1","rival":"r2"}}'),
('default#table:gone', 1, '{"removed":"2026-01-01T00:00:00Z"}'),
('scanning', 1, '{}');
INSERT spez_units (feed, kind, table_name, part, owner, token, seq, position) VALUES
('default', 'ended', '', 'old', '', 0, 0, '{"time":"2026-01-01T00:00:00Z"}'),
('default', 'partition', '', 'new', '', 0, 0, '{"time":"2026-01-01T00:00:00Z","until":"2026-01-02T00:00:00Z","moving_in":true}'),
('default', 'range', 'a', '000', '', 0, 0, '{"key":"AQ==","read":7,"range":{"last":"Ag==","rows":10,"total":20},"barrier":"2026-01-01T00:00:00Z"}'),
('default', 'range', 'c', '', '', 0, 0, '{"range":{"cutting":true}}'),
('default', 'snapshot', '', '', '', 0, 0, '{"barrier":"2026-01-02T00:00:00Z","tables":["b","d"],"deferred":{"d":"Aw=="},"where":{"b":"ID = 1"}}'),
('scanning', 'scan', 'a', '', '', 0, 0, '{"time":"2026-01-01T00:00:00Z","again":{"where":"ID > 1","key":"BA=="}}')
