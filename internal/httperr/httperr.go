// Package httperr keeps what a server said out of an HTTP client's errors.
package httperr

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
)

var errGarbled = errors.New("the answer is not valid HTTP, or was cut short: check the scheme, the port and any proxy")

// Cause returns the cause of a failed request, without its URL. Package http quotes the bytes
// that it cannot parse, and a server may have echoed the request in them. So only errors that are
// known to quote nothing are passed on.
func Cause(err error) error {
	if cause, ok := errors.AsType[*net.OpError](err); ok {
		return cause
	}
	if cause, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return cause
	}
	for _, cause := range []error{context.DeadlineExceeded, context.Canceled, http.ErrSchemeMismatch, io.EOF} {
		if errors.Is(err, cause) {
			return cause
		}
	}
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return context.DeadlineExceeded
	}
	return errGarbled
}
