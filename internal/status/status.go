// Package status finds out which status an HTTP handler answered with.
package status

import (
	"bufio"
	"io"
	"net"
	"net/http"
)

// A Recorder is a ResponseWriter that remembers the final status.
type Recorder struct {
	http.ResponseWriter
	status int
}

// Status returns the status of the response, once the handler has returned.
func (r *Recorder) Status() int {
	if r.status != 0 {
		return r.status
	}
	// Gin's handlers write to gin's own writer, whatever a middleware passes on.
	if own, ok := r.ResponseWriter.(interface{ Status() int }); ok && own.Status() != 0 {
		return own.Status()
	}
	return http.StatusOK
}

func (r *Recorder) record(status int) {
	if r.status == 0 {
		r.status = status
	}
}

// WriteHeader records any status but an interim one.
func (r *Recorder) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		r.record(status)
	}
	r.ResponseWriter.WriteHeader(status)
}

// Write settles the status.
func (r *Recorder) Write(p []byte) (int, error) {
	r.record(r.Status())
	return r.ResponseWriter.Write(p)
}

// ReadFrom keeps the server's sendfile within reach.
func (r *Recorder) ReadFrom(src io.Reader) (int64, error) {
	n, err := io.Copy(r.ResponseWriter, src)
	if n > 0 {
		r.record(r.Status())
	}
	return n, err
}

// FlushError is the form of Flush that http.ResponseController prefers.
func (r *Recorder) FlushError() error {
	err := http.NewResponseController(r.ResponseWriter).Flush()
	if err == nil {
		r.record(r.Status())
	}
	return err
}

// Flush implements http.Flusher.
func (r *Recorder) Flush() { _ = r.FlushError() }

// Hijack implements http.Hijacker. A hijacked connection counts as 101.
func (r *Recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, rw, err := http.NewResponseController(r.ResponseWriter).Hijack()
	if err == nil {
		r.record(http.StatusSwitchingProtocols)
	}
	return conn, rw, err
}

// Unwrap lets http.ResponseController reach the rest.
func (r *Recorder) Unwrap() http.ResponseWriter { return r.ResponseWriter }
