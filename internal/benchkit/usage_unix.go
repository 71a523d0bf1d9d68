//go:build unix

package benchkit

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"
)

func rusage() (u syscall.Rusage) {
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &u) // cannot fail for this process
	return u
}

func cpuTime() time.Duration {
	u := rusage()
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}

func peakMiB() float64 {
	// On Linux getrusage would include the parent's memory from before the exec.
	status, _ := os.ReadFile("/proc/self/status")
	_, line, _ := strings.Cut(string(status), "VmHWM:")
	var kib float64
	if _, err := fmt.Sscan(line, &kib); err == nil {
		return kib / (1 << 10)
	}
	return float64(rusage().Maxrss) / (1 << 20) // macOS counts bytes
}
