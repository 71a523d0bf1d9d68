// Package admin serves a long-running command's probes, metrics, profiles and
// status page. It has no login, so it changes nothing and shows no row data.
package admin

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/pprof"
	"strings"
	"sync"
	"time"
)

// Config describes a Server. Only Address is required.
type Config struct {
	// Address is where to listen. Port 0 takes a free one.
	Address string
	// Title says what the process does, such as "feed default".
	Title string
	// Version is the release of Spez.
	Version string
	// Metrics answers /metrics.
	Metrics http.Handler
	// Local reports this process's own work. It is called every second and must not block.
	Local func() []Table
	// Shared reads what all replicas share. It is called only while the page is open.
	Shared func(context.Context) (Shared, error)
	// Stopping is closed when the process begins to stop, and so is no longer ready.
	Stopping <-chan struct{}
}

// Server is the admin server.
type Server struct {
	cfg      Config
	listener net.Listener
	board    board
	wanted   chan struct{} // asks for a fresh Shared
}

// New opens the port, so that a taken one is reported before any work starts.
func New(cfg Config) (*Server, error) {
	listener, err := net.Listen("tcp", cfg.Address)
	if err != nil {
		return nil, fmt.Errorf("adminAddress: %w", err)
	}
	return &Server{cfg: cfg, listener: listener, wanted: make(chan struct{}, 1)}, nil
}

// URL returns the status page's address on this host.
func (s *Server) URL() string {
	addr := s.listener.Addr().(*net.TCPAddr)
	if addr.IP.IsUnspecified() {
		return fmt.Sprintf("http://localhost:%d/", addr.Port)
	}
	return "http://" + addr.String() + "/"
}

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if s.cfg.Local != nil {
		wg.Go(func() { s.sampleLocal(ctx) })
	}
	if s.cfg.Shared != nil {
		wg.Go(func() { s.readShared(ctx) })
	}
	server := &http.Server{Handler: s.routes(), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.Serve(s.listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("admin server: %w", err)
	}
	return nil
}

func (s *Server) sampleLocal(ctx context.Context) {
	for tick := time.Tick(sampleEvery); ; {
		s.board.sample(time.Now(), s.cfg.Local())
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}

// readShared works apart from the requests, so that the page answers during an
// outage, and any number of open pages cost one read every few seconds.
func (s *Server) readShared(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.wanted:
		}
		readCtx, cancel := context.WithTimeout(ctx, 10*time.Second)
		s.board.share(s.cfg.Shared(readCtx))
		cancel()
		select {
		case <-ctx.Done():
		case <-time.After(shareEvery):
		}
	}
}

func (s *Server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", servePage)
	mux.HandleFunc("GET /status.json", s.serveStatus)
	// Neither probe asks Spanner: a restart mends no outage, and an unready pod
	// would take the status page away when it is most needed.
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		select {
		case <-s.cfg.Stopping:
			http.Error(w, "stopping", http.StatusServiceUnavailable)
		default:
			fmt.Fprintln(w, "ok")
		}
	})
	if s.cfg.Metrics != nil {
		mux.Handle("GET /metrics", s.cfg.Metrics)
	}
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	return mux
}

func (s *Server) serveStatus(w http.ResponseWriter, _ *http.Request) {
	select {
	case s.wanted <- struct{}{}:
	default:
	}
	v := s.board.view()
	v.Title, v.Version = s.cfg.Title, s.cfg.Version
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	_ = json.NewEncoder(w).Encode(v) // fails only if the reader has left
}

//go:embed page.html
var page string

// policy lets the page run its own script and style, and nothing else.
var policy = "default-src 'none'; connect-src 'self'; img-src data:; script-src " + inlineHash("script") + "; style-src " + inlineHash("style")

func inlineHash(element string) string {
	_, rest, _ := strings.Cut(page, "<"+element+">")
	body, _, _ := strings.Cut(rest, "</"+element+">")
	// A browser hashes the text after it has normalised the line ends.
	sum := sha256.Sum256([]byte(strings.ReplaceAll(body, "\r\n", "\n")))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

func servePage(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", policy)
	_, _ = io.WriteString(w, page)
}
