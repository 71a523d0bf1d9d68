// Package poller reads the rows that change in Spanner, encodes them as Avro,
// hands them to a [Sink], and records in Spanner how far it has got.
//
// A feed either scans tables by a commit-timestamp column or reads a change
// stream. Its work is cut into units: a table, a shard of a table, a partition
// of a stream, or a stream's snapshot. Any number of replicas may run one feed.
// They share its units with no leader, each under one lease.
//
// A position moves only over changes that the sink has confirmed or that have
// been recorded as rejected, so nothing is lost. A plain Sink sees each change
// at least once, and a [TxSink] exactly once.
//
// Create the state tables once with [Create], then call [New] and [Poller.Run].
package poller
