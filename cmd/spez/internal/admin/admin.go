// Package admin serves a long-running command's probes, metrics, profiles and
// console. Only a request with the token can change anything, or see a key, a
// payload or an error that might quote one.
package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"sync"
	"sync/atomic"
	"time"
)

// Config describes a Server. Only Address is required.
type Config struct {
	// Address is where to listen. Port 0 takes a free one.
	Address string
	// Token lets an operator sign in. Without one nobody can.
	Token string
	// Title says what the process does, such as "feed default".
	Title string
	// Version is the release of Spez.
	Version string
	// Metrics answers /metrics.
	Metrics http.Handler
	// Local reports this process's own work. It is called every second and must not block.
	Local func() []Table
	// RateOver is what the rates of that work are averaged over. The default is ten seconds.
	RateOver time.Duration
	// Store is read every few seconds while a page is open, and its feeds now and then for the charts.
	Store Store
	// Stopping is closed when the process begins to stop, and so is no longer ready.
	Stopping <-chan struct{}
	Logger   *slog.Logger
}

// Server is the admin server.
type Server struct {
	cfg      Config
	listener net.Listener
	feeds    *watched[[]Feed]
	queues   *watched[[]Queue]
	lists    lists
	picture  atomic.Pointer[picture]

	mu     sync.Mutex // held while the next picture is made
	board  board
	charts charts
}

// New opens the port, so that a taken one is reported before any work starts.
func New(cfg Config) (*Server, error) {
	listener, err := net.Listen("tcp", cfg.Address)
	if err != nil {
		return nil, fmt.Errorf("adminAddress: %w", err)
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	s := &Server{cfg: cfg, listener: listener, board: board{rateOver: cmp.Or(cfg.RateOver, 10*time.Second)}}
	s.feeds, s.queues = newWatched[[]Feed](false), newWatched[[]Queue](true)
	s.sample()
	return s, nil
}

// URL returns the page's address on this host.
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
	wg.Go(func() {
		for tick := time.Tick(sampleEvery); ; s.sample() {
			select {
			case <-ctx.Done():
				return
			case <-tick:
			}
		}
	})
	if store := s.cfg.Store; store != nil {
		// They are read apart, so that a queue which is slow to count delays no news of a feed.
		wg.Go(func() { s.feeds.run(ctx, store.Feeds, time.Tick(chartEvery), s.draw) })
		wg.Go(func() { s.queues.run(ctx, store.Queues, nil, s.draw) })
	}
	server := &http.Server{Handler: s.routes(), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.Serve(s.listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("admin server: %w", err)
	}
	return nil
}

func (s *Server) sample() {
	if s.cfg.Local != nil {
		tables := s.cfg.Local()
		s.mu.Lock()
		s.board.sample(time.Now(), tables)
		s.mu.Unlock()
	}
	s.draw()
}

func (s *Server) stopping() bool {
	select {
	case <-s.cfg.Stopping:
		return true
	default:
		return false
	}
}

func (s *Server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", s.servePage)
	mux.HandleFunc("GET /status.json", s.serveStatus)
	mux.HandleFunc("GET /api/view", s.serveView)
	if store := s.cfg.Store; store != nil {
		mux.HandleFunc("GET /api/rejects", s.guard(serveList(s, store.Rejects)))
		mux.HandleFunc("GET /api/jobs", s.guard(serveList(s, store.Jobs)))
		mux.HandleFunc("GET /api/tenants", s.guard(serveList(s, store.Tenants)))
		mux.HandleFunc("GET /api/kinds", s.guard(serveList(s, store.UnknownKinds)))
		mux.HandleFunc("GET /api/workers", s.ofKnownQueue(serveList(s, store.Workers)))
		mux.HandleFunc("GET /api/schedules", s.ofKnownQueue(s.serveSchedules))
		mux.Handle("POST /api/actions", http.NewCrossOriginProtection().Handler(s.guard(s.serveAction)))
	}
	// Neither probe asks Spanner: a restart mends no outage, and an unready pod
	// would take the page away when it is most needed.
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if s.stopping() {
			http.Error(w, "stopping", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	if s.cfg.Metrics != nil {
		mux.Handle("GET /metrics", s.cfg.Metrics)
	}
	mux.HandleFunc("GET /debug/pprof/", s.guardProfile(pprof.Index))
	mux.HandleFunc("GET /debug/pprof/profile", s.guardProfile(pprof.Profile))
	mux.HandleFunc("GET /debug/pprof/trace", s.guardProfile(pprof.Trace))
	return mux
}
