package recipes

import (
	"net/http"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/labstack/echo/v4"
	"github.com/rs/cors"
)

// limit is what ratelimit.Middleware returns.
type middleware = func(http.Handler) http.Handler

func onServeMux(limit middleware, login http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /login", limit(login))
	return withCORS(mux)
}

func onChi(limit middleware, login http.HandlerFunc) http.Handler {
	router := chi.NewRouter()
	router.With(limit).Post("/login", login)
	return withCORS(router)
}

func onEcho(limit middleware, login echo.HandlerFunc) http.Handler {
	router := echo.New()
	router.POST("/login", login, echo.WrapMiddleware(limit))
	return withCORS(router)
}

func onGin(limit middleware, login gin.HandlerFunc) http.Handler {
	router := gin.New()
	router.POST("/login", func(c *gin.Context) {
		limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { c.Next() })).ServeHTTP(c.Writer, c.Request)
		c.Abort() // the rest of the chain has run, or has been refused
	}, login)
	return withCORS(router)
}

// CORS goes outside: it answers preflights before they count, and marks 429s too.
func withCORS(h http.Handler) http.Handler {
	return cors.New(cors.Options{
		AllowedOrigins: []string{"https://app.example.com"},
		AllowedHeaders: []string{"Authorization", "Content-Type"},
		ExposedHeaders: []string{
			"Retry-After", "RateLimit", "RateLimit-Policy",
			"X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset",
		},
	}).Handler(h)
}
