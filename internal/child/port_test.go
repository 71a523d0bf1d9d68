package child_test

import (
	"net"
	"os/exec"
	"runtime"
	"sync"
	"testing"

	"github.com/spez/spez/internal/child"
)

func TestFreePortsStayFreeWhileProcessesStart(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux holds the ports back")
	}
	var starters sync.WaitGroup
	t.Cleanup(starters.Wait)
	for range 2 {
		starters.Go(func() {
			for t.Context().Err() == nil {
				_ = exec.Command("true").Run()
			}
		})
	}
	seen := map[string]bool{}
	for range 500 {
		port, err := child.FreePort(t.Context())
		if err != nil || seen[port] {
			t.Fatalf("port %s (given before: %v): %v", port, seen[port], err)
		}
		seen[port] = true
		listener, err := net.Listen("tcp", "127.0.0.1:"+port)
		if err != nil {
			t.Fatal(err)
		}
		listener.Close()
	}
}
