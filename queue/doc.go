// Package queue is a job queue in a Spanner table. Messages are sent, and can
// be acknowledged, in the same transaction as the application's own writes.
//
// A message whose transaction commits is delivered at least once. A handler
// that calls [Delivery.AckTx] has its Spanner writes applied exactly once.
// Messages of one group are handled one at a time, in commit order; others are
// handled roughly oldest first.
//
// Make the tables with [Create] or [DDL], open them with [New], send with
// [Queue.SendTx], and handle messages with [Receiver.Run], or each [Kind] by
// itself with a [Worker]. A [Schedule] sends at set times, and [Controls] pause
// and limit all receivers together.
//
// # One job, five types
//
//   - A [Message] is what you send.
//   - An [Envelope] is that message as it is read back. The next three embed it.
//   - A [Delivery] is one attempt at it, which a handler gets.
//   - A [Job] is how it stands now, from [Queue.Get] and [Queue.List].
//   - A [DeadLetter] is one that has failed for good, from [Queue.DeadLetters].
package queue
