// Package archiver keeps events in Cloud Storage, and reads them back.
//
// A [Writer] takes events from subscriptions or queues and stores them as
//
//	PREFIX/spez_table=TABLE/spez_date=YYYY-MM-DD/NAME.avro
//
// dated by commit time in UTC. Each object is a standard Avro container of one
// schema: the row's fields, then _spez_id, _spez_op and _spez_commit_ts. The
// Cloud Run function in the module's root writes the same layout.
//
// A message is acknowledged only after its object is durable, so an event may be
// stored more than once but is never lost. A [Reader] drops the repeats, and
// gives the events in commit order or sends them to a sink again.
package archiver
