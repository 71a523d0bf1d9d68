// Package run is one receiver at work. run.go starts a loop, whose one goroutine decides when to claim
// and how much (poll.go), and when to settle (loop.go). A message passes through it once:
//
//	claim.go   drives one claim: find.go reads what is due without locks, package claim chooses
//	           among that, and take.go claims the chosen messages, as a [Lease] each
//	poll.go    accepts the leases, and hands them to the pool
//	pool.go    starts the handler's calls, which run.go makes, while renew.go keeps the leases
//	lease.go   judges what the handler returns
//	settle.go  stores that verdict
//
// In a busy group, handover.go acknowledges one message and claims the next in one commit.
//
// A run of messages is those of one group, side by side in its order, that one claim takes. Each is held only
// for as long as those ahead of it are held or gone. A message with no group is a run by itself.
package run
