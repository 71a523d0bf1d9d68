// Package run is one receiver at work. A message passes through it once:
//
//	find.go    reads what is due, without locks
//	claim.go   has package claim choose among that, within the queue's limits
//	take.go    claims the chosen messages, as a [Lease] each
//	pool.go    calls the handler, while renew.go keeps the lease
//	settle.go  stores what the handler's result calls for
//
// run.go starts all that. loop.go decides when to settle, and poll.go when to claim and how much.
// The other files each serve one feature, which costs nothing while it is unused.
package run
