// JAX's special functions that CUDA lacks. Each is summed in double, to the precision of its type
// F. The formulas are those of the NIST Digital Library of Mathematical Functions (DLMF).
#pragma once

namespace lax {
namespace special {

constexpr double kPi = 3.14159265358979323846;
// A series near its turning point needs about the square root of its parameter in terms.
constexpr int kMaxTerms = 1 << 20;

template <class F>
constexpr double kTolerance = sizeof(F) == 4 ? 1e-9 : 4e-16;

// By reflection, the recurrence, and the asymptotic series (DLMF 5.11.2).
inline double digamma(double x) {
  double sum = 0;
  if (x <= 0 && x == floor(x)) return NAN;
  if (x < 0) sum = -kPi / tan(kPi * (x - rint(x))), x = 1 - x;
  for (; x < 16; ++x) sum -= 1 / x;
  const double y = 1 / (x * x);
  return sum + log(x) - 0.5 / x -
         y * (1. / 12 - y * (1. / 120 - y * (1. / 252 - y * (1. / 240 - y * (1. / 132)))));
}

// Hurwitz's, by the Euler-Maclaurin formula (DLMF 25.11.43).
inline double zeta(double s, double q) {
  if (s == 1) return INFINITY;
  if (!(s > 1) || !(q > -kMaxTerms) || (q <= 0 && s != floor(s))) return NAN;
  if (q <= 0 && q == floor(q)) return fmod(s, 2.0) == 0 ? INFINITY : NAN;
  double sum = 0;
  for (int i = 0; i < 12 || q < 16; ++i, ++q) sum += pow(q, -s);
  // The Bernoulli numbers B(2k) / (2k)!.
  constexpr double kFactors[] = {1. / 12,         -1. / 720,     1. / 30240,
                                 -1. / 1209600,   1. / 47900160, -691. / 1307674368000,
                                 1. / 74724249600};
  const double power = pow(q, -s);
  if (power == 0) return sum + pow(q, 1 - s) / (s - 1);
  double term = power * s / q;
  sum += power * (q / (s - 1) + 0.5);
  for (double factor : kFactors) {
    sum += factor * term;
    term *= (s + 1) * (s + 2) / (q * q);
    s += 2;
  }
  return sum;
}

// One tail of the gamma distribution is `exp(log_factor) * sum`, and its derivative in `a` is
// `exp(log_factor) * slope`. The lower has a series (DLMF 8.7.1), and the upper a continued
// fraction (DLMF 8.9.2), which is evaluated by Lentz's method.
struct GammaTail {
  bool is_upper;
  double log_factor, sum, slope;

  GammaTail(double a, double x, double tolerance)
      : is_upper(x > a + 1), log_factor(a * log(x) - x - lgamma(a)) {
    if (is_upper) {
      double b = x + 1 - a, d = 1 / b, inverse_c = 0;
      double d_slope = d, c_slope = 0, log_slope = d;  // Each is the derivative of a logarithm.
      sum = d;
      for (int i = 1; i < kMaxTerms; ++i) {
        const double numerator = i * (a - i);
        b += 2;
        const double next_d = 1 / (b + numerator * d), c = b + numerator * inverse_c;
        d_slope = -next_d * (d * (i + numerator * d_slope) - 1);
        c_slope = (inverse_c * (i - numerator * c_slope) - 1) / c;
        d = next_d, inverse_c = 1 / c;
        sum *= c * d;
        log_slope += c_slope + d_slope;
        if (!(fabs(c * d - 1) + fabs(c_slope + d_slope) > 2 * tolerance)) break;
      }
      slope = sum * log_slope;
    } else {
      double term = 1 / a, harmonic = term;
      sum = term, slope = -term * harmonic;
      for (int i = 1; i < kMaxTerms && term > sum * tolerance; ++i) {
        term *= x / (a + i);
        harmonic += 1 / (a + i);
        sum += term;
        slope -= term * harmonic;
      }
    }
    slope += sum * (log(x) - digamma(a));
  }
};

template <class F>
double gamma_probability(double a, double x, bool is_upper) {
  if (!(a >= 0 && x >= 0) || (a == 0 && x == 0)) return NAN;
  if (x == INFINITY || a == 0) return !is_upper;
  if (x == 0 || a == INFINITY) return is_upper;
  const GammaTail tail(a, x, kTolerance<F>);
  const double probability = exp(tail.log_factor) * tail.sum;
  return tail.is_upper == is_upper ? probability : 1 - probability;
}

// The lower tail of the beta distribution, for x below the mean (DLMF 8.17.22).
inline double beta_tail(double a, double b, double x, double tolerance) {
  double c = 1, d = 1 / (1 - (a + b) * x / (a + 1)), sum = d;
  const auto advance = [&](double numerator) {
    d = 1 / (1 + numerator * d);
    c = 1 + numerator / c;
    sum *= c * d;
    return fabs(c * d - 1);
  };
  for (int m = 1; m < kMaxTerms; ++m) {
    const double k = a + 2 * m;
    const double even = advance(m * (b - m) * x / ((k - 1) * k));
    if (!(even + advance(-(a + m) * (a + b + m) * x / (k * (k + 1))) > 2 * tolerance)) break;
  }
  return exp(a * log(x) + b * log1p(-x) + lgamma(a + b) - lgamma(a) - lgamma(b)) * sum / a;
}

// I(order, x) * exp(-x) for x >= 0, by its power series (DLMF 10.25.2) or for large x by 10.40.1.
inline double scaled_bessel(int order, double x, double tolerance) {
  const bool is_large = x > 20;
  double term = is_large || order == 0 ? 1 : x / 2, sum = term;
  for (int k = 1; fabs(term) > sum * tolerance; ++k) {
    term *= is_large ? ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * x)
                     : x * x / (4 * k * (k + order));
    sum += term;
  }
  return is_large ? sum / sqrt(2 * kPi * x) : sum * exp(-x);
}

}  // namespace special

template <class F>
F digamma(F x) {
  return special::digamma(x);
}

template <class F>
F zeta(F s, F q) {
  return special::zeta(s, q);
}

template <class F>
F polygamma(F order, F x) {
  const double n = order;
  if (n < 0 || n != floor(n)) return NAN;
  if (n == 0) return special::digamma(x);
  return (fmod(n, 2.0) == 0 ? -1 : 1) * tgamma(n + 1) * special::zeta(n + 1, x);
}

template <class F>
F igamma(F a, F x) {
  return special::gamma_probability<F>(a, x, false);
}

template <class F>
F igammac(F a, F x) {
  return special::gamma_probability<F>(a, x, true);
}

template <class F>
F igamma_grad_a(F a, F x) {
  if (!(a > 0 && x >= 0)) return NAN;
  if (x == 0 || x == INFINITY) return 0;
  const special::GammaTail tail(a, x, special::kTolerance<F>);
  return (tail.is_upper ? -1 : 1) * exp(tail.log_factor) * tail.slope;
}

// How a sample x moves with `a`, at a fixed quantile.
template <class F>
F random_gamma_grad(F a, F x) {
  if (!(a > 0 && x >= 0)) return NAN;
  if (x == 0) return 0;
  const special::GammaTail tail(a, x, special::kTolerance<F>);
  return (tail.is_upper ? x : -x) * tail.slope;
}

template <class F>
F regularized_incomplete_beta(F a, F b, F x) {
  const bool is_at_zero = a == 0 || b == INFINITY, is_at_one = b == 0 || a == INFINITY;
  if (!(a >= 0 && b >= 0 && x >= 0 && x <= 1) || (is_at_zero && is_at_one)) return NAN;
  if (x == 0 || x == 1) return x;
  if (is_at_zero || is_at_one) return is_at_zero;
  if (x < (a + 1.0) / (a + b + 2.0)) return special::beta_tail(a, b, x, special::kTolerance<F>);
  return 1 - special::beta_tail(b, a, 1.0 - x, special::kTolerance<F>);
}

template <class F>
F bessel_i0e(F x) {
  return special::scaled_bessel(0, fabs(x), special::kTolerance<F>);
}

template <class F>
F bessel_i1e(F x) {
  return copysign(special::scaled_bessel(1, fabs(x), special::kTolerance<F>), double(x));
}

}  // namespace lax
