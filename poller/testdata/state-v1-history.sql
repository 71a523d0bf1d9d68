INSERT spez_feeds (feed, format_version, source) VALUES
('default', 1, '{"stream":"changes","tables":["spez_poller_table"]}'),
('default#ties', 1, '{"destinations":{"spez_poller_table":"projects/p/topics/elsewhere"},"removed":["more"]}'),
('default#table:spez_poller_table', 1, '{"checked":"2026-01-02T00:00:00Z","blind":["change stream changes did not watch it"],"gaps":[{"from":"2026-01-01T00:00:00Z","to":"2026-01-01T01:00:00Z","reason":"it did not exist","unsure":true},{"from":"2026-01-02T00:00:00Z","reason":"change stream changes did not watch it"}],"columns":{"id":{},"pan":{"withheld":true},"color":{"added":"2026-01-01T00:00:00Z"}}}')
