package speztest

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"

	"github.com/fsouza/fake-gcs-server/fakestorage"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// storageHost is the name that the fake knows itself by, whichever endpoint a
// request came through. Nothing resolves it.
const storageHost = "storage.invalid"

func (e *Env) startStorage(context.Context, Config) error {
	server, err := fakestorage.NewServerWithOptions(fakestorage.Options{
		NoListener: true, Scheme: "http", PublicHost: storageHost, ExternalURL: "http://" + storageHost,
	})
	if err != nil {
		return err
	}
	e.storage = server.HTTPHandler()
	return nil
}

// storageHandler takes every HTTP request through the faults to the fake. It
// also stands in for the metadata server, to catch whoever asks for one.
func (e *Env) storageHandler(caller string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/computeMetadata/") {
			e.metadataCalls.Add(1)
			http.Error(w, "speztest has no metadata server", http.StatusForbidden)
			return
		}
		call := storageCall(r)
		call.Caller = caller
		struck := e.faults.strike(call)
		if err := struck.before(r.Context()); err != nil {
			writeStorageError(w, err)
			return
		}
		reply := &storageReply{ResponseWriter: w, host: r.Host}
		r.Host = storageHost
		if progress := (&transfer{r: r, struck: struck}); call.Method == "WriteObject" {
			r.Body = &upload{r.Body, progress}
		} else {
			reply.progress = progress
		}
		if slices.ContainsFunc(struck, dropsReply) {
			e.storage.ServeHTTP(httptest.NewRecorder(), r)
			writeStorageError(w, struck.after(r.Context()))
			return
		}
		e.storage.ServeHTTP(reply, r)
	})
}

// storageCall names a request of the JSON or XML API as the gRPC API would.
func storageCall(r *http.Request) Call {
	query := r.URL.Query()
	if strings.HasPrefix(r.URL.Path, "/upload/") {
		return Call{Method: "WriteObject", Object: query.Get("name")}
	}
	rest, isJSON := strings.CutPrefix(strings.TrimPrefix(r.URL.Path, "/download"), "/storage/v1/b")
	bucket, rest, _ := strings.Cut(strings.TrimPrefix(rest, "/"), "/")
	object, isObject := strings.CutPrefix(rest, "o/")
	verbs := map[string]string{http.MethodGet: "Get", http.MethodPost: "Create", http.MethodDelete: "Delete"}
	verb := cmp.Or(verbs[r.Method], "Update")
	switch {
	case !isJSON:
		return Call{Method: "ReadObject", Object: rest}
	case isObject && query.Get("alt") == "media":
		return Call{Method: "ReadObject", Object: object}
	case isObject:
		return Call{Method: verb + "Object", Object: object}
	case rest == "o":
		return Call{Method: "ListObjects", Object: query.Get("prefix")}
	case bucket == "" && verb == "Get":
		return Call{Method: "ListBuckets"}
	}
	return Call{Method: verb + "Bucket"}
}

var httpStatuses = map[codes.Code]int{
	codes.InvalidArgument:    http.StatusBadRequest,
	codes.Unauthenticated:    http.StatusUnauthorized,
	codes.PermissionDenied:   http.StatusForbidden,
	codes.NotFound:           http.StatusNotFound,
	codes.AlreadyExists:      http.StatusConflict,
	codes.FailedPrecondition: http.StatusPreconditionFailed,
	codes.ResourceExhausted:  http.StatusTooManyRequests,
	codes.Unavailable:        http.StatusServiceUnavailable,
	codes.DeadlineExceeded:   http.StatusGatewayTimeout,
}

func writeStorageError(w http.ResponseWriter, err error) {
	s := status.Convert(err)
	code := cmp.Or(httpStatuses[s.Code()], http.StatusInternalServerError)
	body := map[string]any{"error": map[string]any{"code": code, "message": s.Message()}}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(body) // the client may have left
}

// transfer applies the faults that strike part of the way through a body.
type transfer struct {
	r      *http.Request
	struck strikes
	bytes  int
}

// room returns how many of n bytes may pass before the next fault is due.
func (t *transfer) room(n int) int {
	for _, f := range t.struck {
		if f.After > t.bytes {
			n = min(n, f.After-t.bytes)
		}
	}
	return n
}

func (t *transfer) passed(n int) {
	t.bytes += n
	if t.struck.during(t.r.Context(), t.bytes-n, t.bytes) != nil {
		panic(http.ErrAbortHandler) // net/http's way to cut a connection
	}
}

type upload struct {
	io.ReadCloser
	progress *transfer
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.ReadCloser.Read(p[:u.progress.room(len(p))])
	u.progress.passed(n)
	return n, err
}

type storageReply struct {
	http.ResponseWriter
	host     string
	progress *transfer // nil during an upload
}

// WriteHeader sends the rest of a resumable upload back to the endpoint that began it.
func (w *storageReply) WriteHeader(code int) {
	if location := w.Header().Get("Location"); location != "" {
		w.Header().Set("Location", strings.Replace(location, storageHost, w.host, 1))
	}
	w.ResponseWriter.WriteHeader(code)
}

func (w *storageReply) Write(p []byte) (written int, err error) {
	if w.progress == nil || len(w.progress.struck) == 0 {
		return w.ResponseWriter.Write(p)
	}
	for written < len(p) && err == nil {
		var n int
		n, err = w.ResponseWriter.Write(p[written:][:w.progress.room(len(p)-written)])
		written += n
		_ = http.NewResponseController(w.ResponseWriter).Flush() // a failure shows in the next write
		w.progress.passed(n)
	}
	return written, err
}
