// Package spezclient has the options with which the spez command opens its Spanner clients.
// A program that imports poller or queue works without them, and better with them.
package spezclient

import (
	"google.golang.org/api/option"
	"google.golang.org/grpc"

	"github.com/spez/spez/internal/codec"
	"github.com/spez/spez/internal/session"
)

// Options returns the options for one Spanner client. With them it decodes rows with less CPU, and it gets
// a new session when Spanner has lost its own, where every call would otherwise fail until a restart.
func Options() []option.ClientOption {
	return append(session.Renewing(), option.WithGRPCDialOption(grpc.WithDefaultCallOptions(codec.Option)))
}
