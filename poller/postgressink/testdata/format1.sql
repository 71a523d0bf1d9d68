-- A copy in the first format, with a column of the user's own and one that the feed had stopped sending.
CREATE TABLE IF NOT EXISTS spez_deletes_v1 (
  table_name text COLLATE "C",
  row_id text COLLATE "C",
  change text COLLATE "C" NOT NULL,
  deleted_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (table_name, row_id)
);
CREATE INDEX IF NOT EXISTS spez_deletes_v1_by_age ON spez_deletes_v1 (table_name, deleted_at);
CREATE TABLE IF NOT EXISTS "Orders" (
  "ID" bigint,
  "Item" text,
  "Email" text,
  "Timestamp" timestamp with time zone,
  _spez_id text COLLATE "C" NOT NULL DEFAULT '',
  PRIMARY KEY ("ID")
);
ALTER TABLE "Orders" ADD mine int;
INSERT INTO spez_deletes_v1 VALUES
  ('Orders', '', '', 'infinity'),
  ('Orders', 'c3pe0nk8v1h6j2u5a9qd', '01rgk5m0000000002f1a', '2026-01-01T00:00:00Z');
INSERT INTO "Orders" VALUES
  (1, 'a', '1@example.com', NULL, '5lq0s7t3b8d1f4h6k2m901rgk5m0000000vv0000'),
  (2, 'a', '2@example.com', NULL, 'g7r2c9e4n1p6t3v8a5j001rgk5m0000000vv0000');
