package postgressink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// A URL may hold a password, so no parser's error about it is passed on.
var errURL = errors.New("write postgres://USER:PASSWORD@HOST:PORT/DATABASE?OPTIONS with options that psql takes, " +
	"and with signs such as / and @ in the password percent-encoded, or the password in PGPASSWORD")

// harmless has libpq's parameters that the driver lacks, each with the values that ask for no more than it does.
var harmless = map[string][]string{
	"gssencmode": {"disable", "prefer"}, "gssdelegation": {"0"}, "gsslib": nil,
	"sslcompression": {"0", "1"}, "sslcrl": nil, "sslcrldir": nil, "sslkeylogfile": nil, "requiressl": {"0"},
	"ssl_min_protocol_version": {"TLSv1", "TLSv1.1", "TLSv1.2"}, "ssl_max_protocol_version": {"TLSv1.3"},
	"hostaddr": nil, "requirepeer": nil, "load_balance_hosts": {"disable"}, "replication": {"0", "false", "off", "no"},
	"scram_client_key": nil, "scram_server_key": nil,
	"oauth_issuer": nil, "oauth_client_id": nil, "oauth_client_secret": nil, "oauth_scope": nil,
}

// Open returns a Sink with a pool of its own, for a URL such as psql takes. It makes no calls.
// The URL may also set search_path and pool_max_conns. The caller must close the Sink.
func Open(url string) (*Sink, error) {
	cfg, err := pgxpool.ParseConfig(url)
	_, rest, _ := strings.Cut(url, "://")
	authority, _, _ := strings.Cut(rest, "/")
	beforeQuery, _, _ := strings.Cut(rest, "?")
	// An unescaped / in a password would make the rest of it the name of a database, which errors show.
	if err != nil || strings.Contains(beforeQuery, "@") && !strings.Contains(authority, "@") {
		return nil, errURL
	}
	conn := &cfg.ConnConfig.Config
	searchPath := take(conn, "search_path")
	if err := cmp.Or(takeTCP(conn), takeHarmless(conn)); err != nil {
		return nil, err
	}
	fallback := take(conn, "fallback_application_name")
	conn.RuntimeParams["application_name"] = cmp.Or(conn.RuntimeParams["application_name"], fallback, "spez")
	conn.RuntimeParams["client_encoding"] = "UTF8"
	pool, err := pgxpool.NewWithConfig(context.Background(), cfg)
	if err != nil {
		return nil, errURL
	}
	return &Sink{pool: pool, searchPath: searchPath, ownsPool: true}, nil
}

// Close closes the pool, if [Open] made it.
func (s *Sink) Close() {
	if s.ownsPool {
		s.pool.Close()
	}
}

// take removes a parameter that the driver would otherwise pass on to the server.
func take(conn *pgconn.Config, name string) string {
	value := conn.RuntimeParams[name]
	delete(conn.RuntimeParams, name)
	return value
}

func takeHarmless(conn *pgconn.Config) error {
	for _, name := range slices.Sorted(maps.Keys(harmless)) {
		if value := take(conn, name); value != "" && !slices.Contains(harmless[name], value) {
			return fmt.Errorf("the URL's parameter %s cannot be honoured: remove it", name)
		}
	}
	return nil
}

// takeTCP honours the parameters that say when a silent connection is dead.
func takeTCP(conn *pgconn.Config) error {
	if timeout := take(conn, "tcp_user_timeout"); timeout != "" && timeout != "0" {
		return errors.New("the URL's parameter tcp_user_timeout cannot be honoured: remove it, since each call has a " +
			"deadline")
	}
	numbers := map[string]int{"keepalives": 1, "keepalives_idle": 0, "keepalives_interval": 0, "keepalives_count": 0}
	for name := range numbers {
		if value := take(conn, name); value != "" {
			n, err := strconv.Atoi(value)
			if err != nil {
				return fmt.Errorf("the URL's parameter %s must be a whole number", name)
			}
			numbers[name] = max(n, 0)
		}
	}
	dialer := &net.Dialer{Timeout: conn.ConnectTimeout, KeepAlive: -1, KeepAliveConfig: net.KeepAliveConfig{
		Enable:   numbers["keepalives"] != 0,
		Idle:     time.Duration(numbers["keepalives_idle"]) * time.Second,
		Interval: time.Duration(numbers["keepalives_interval"]) * time.Second,
		Count:    numbers["keepalives_count"],
	}}
	conn.DialFunc = dialer.DialContext
	return nil
}
