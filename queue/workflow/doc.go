// Package workflow runs long processes, such as an order's saga, as jobs of a [queue.Queue].
//
// A workflow is a function that runs from the top at each attempt. A step that has ended returns what it
// stored, so the function gets back to where it was. Steps are known by name and not by order, so a deploy may
// add, drop or move them. A wait holds no worker and costs no attempt.
//
// Declare a [Kind], give its function to a [queue.Worker] with [Handle], and start a run with [Kind.Start].
// In the function, put each effect into a [Step] or a [StepTx], and wait with [Sleep], [Await] and [All].
//
// Return every error that those give, other than a [*StepError] or [ErrTimeout] that you mean to handle.
// That is how a run goes to sleep, and how a step is tried again.
package workflow
