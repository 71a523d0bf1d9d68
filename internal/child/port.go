package child

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
)

// FreePort returns a port on 127.0.0.1 for a child that cannot choose its own. Nothing listens
// there, and for about a minute Linux gives it only to a server that asks for it by number.
func FreePort(ctx context.Context) (string, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return "", fmt.Errorf("find a free port: %w", err)
	}
	if err := errors.Join(reserve(ctx, listener), listener.Close()); err != nil {
		return "", fmt.Errorf("reserve a port: %w", err)
	}
	// A process that another goroutine is starting holds a copy of the listener until its exec.
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", listener.Addr().String())
		if err != nil {
			return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port), ctx.Err()
		}
		_ = conn.Close()
	}
}

// reserve leaves a connection in TIME_WAIT on the listener's port, by closing that end first.
func reserve(ctx context.Context, listener net.Listener) error {
	client, err := new(net.Dialer).DialContext(ctx, "tcp", listener.Addr().String())
	if err != nil {
		return err
	}
	defer client.Close()
	server, err := listener.Accept()
	if err != nil {
		return err
	}
	defer server.Close()
	return server.(*net.TCPConn).CloseWrite()
}
