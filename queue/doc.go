// Package queue is a job queue in a Spanner table. Messages are sent, and can
// be acknowledged, in the same transaction as the application's own writes.
//
// A message whose transaction commits is delivered at least once. A handler
// that calls [Delivery.AckTx] has its Spanner writes applied exactly once.
// Messages of one group are handled one at a time, in commit order; others are
// handled roughly oldest first.
//
// Make the table with [Create] or [DDL], open it with [New], send with
// [Queue.SendTx], and handle messages with [Receiver.Run], or each [Kind] by
// itself with a [Worker]. A [Schedule] sends at set times, [Controls] pause and
// limit all receivers together, and [Queue.Get] shows how a job has fared.
package queue
