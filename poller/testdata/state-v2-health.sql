INSERT spez_feeds (feed, format_version, source) VALUES
('default', 1, '{}'),
('default#paused', 1, '{"since":"2026-01-03T00:00:00Z"}'),
('default#table:a', 1, '{"name":"A","outline":{"poll":2000000000,"schema":"a-1","fields":[{"name":"ID","type":"INT64","key":true},{"name":"Note","type":"STRING(MAX)","nullable":true}]}}'),
('#health:default#r1', 1, '{"stopping":true,"paused":true,"rates":{"a":{"sent":1.5,"dropped":0.5}},"troubles":[{"table":"A","activity":"send","since":"2026-01-02T00:00:00Z","what":"w","fix":"f","stalled":true,"holds":true}],"past":[{"activity":"checkpoint","since":"2026-01-01T00:00:00Z","what":"p"}]}'),
('#health:default#later', 2, '["anything"]'),
('#health:default#gone', 1, '{"troubles":[{"table":"A","activity":"read","since":"2025-01-01T00:00:00Z","what":"left behind"}]}'),
('other@projects/p/instances/i/databases/d', 1, '{}'),
('#health:other@projects/p/instances/i/databases/d#r2', 1, '{"exit":{"activity":"plan","since":"2026-01-01T00:00:00Z","what":"w","fix":"f"}}');
INSERT spez_replicas (feed, replica, scope, renewed_at, lease_ms) VALUES
('default', 'r1', '2:paused', '2026-01-01T00:00:00Z', 6000000000000),
('default', 'later', '2:x', '2026-01-01T00:00:00Z', 6000000000000),
('default', 'earlier', '2:x', '2026-01-01T00:00:00Z', 6000000000000);
INSERT spez_units (feed, kind, table_name, part, owner, token, seq, position) VALUES
('default', 'scan', 'a', '', '', 0, 0, '{"until":"2026-01-01T00:00:00Z","key":"AQ==","read":30,"total":50,"backfill":true}')
